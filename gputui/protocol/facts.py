"""What a training process finds out about itself once, as opposed to at each step."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Facts(NamedTuple):
    """What is known of a process.

    None means unknown. A later record fills in or replaces single fields of an earlier one.
    """

    engine: str | None = None
    dtype: str | None = None
    """The dtype of the computation. Under autocast the weights have another."""
    weights_dtype: str | None = None
    """The dtype that most of the weights are kept in."""
    weights: Literal["pretrained", "random"] | None = None
    weights_device: str | None = None
    missing_weights: list[str] | None = None
    transformers: str | None = None
    parameters: int | None = None
    """Those that are trained."""
    total_parameters: int | None = None
    """Frozen ones too."""
    model_load_s: float | None = None
    items_per_step: float | None = None
    """How many items this rank works on in a step."""
    item: str | None = None
    """What is counted, in the plural: tokens, samples."""
    channels: dict[str, float] | None = None
    """The parts of the loss, and the weight of each."""
    cpu_reference: dict[str, float] | None = None
    """Step 1's losses from an fp32 pass on the CPU."""
    fp32_matrices: bool | None = None
    """Whether most of a script's weights are matrices in fp32."""
    autocasts: bool | None = None
    """Whether a script's model runs under autocast. It is unknown for a compiled one."""
    fp32_convolutions: bool | None = None
    """Whether it runs convolutions whose weights are in fp32."""
    computes_in_fp32: bool | None = None
    """Whether most of the layers that a script runs, trained or not, work on fp32 tensors."""
    tf32: bool | None = None
    """Whether a script lets its fp32 matrix products use the tensor cores."""
    speedups: list[str] | None = None
    """The speed-ups that are in use. One that has been turned off is no longer among them."""
    speedup_steps: dict[str, int] | None = None
    """The step at which each speed-up was first used, even if it has been turned off since."""
    speedup_checks: int | None = None
    """How many times outputs and gradients were compared with the plain ones, and matched."""
    plain_step_ms: float | None = None
    """The mean step that `auto` has timed with no speed-up."""
    sped_up_step_ms: float | None = None
    """The same with those that it has kept. It is 0 once none is in use any more."""
    weights_changed_pct: float | None = None
    """The share of the weights that step 1's update changed."""
    flops_per_step: float | None = None
    """The floating-point operations of one step on this rank."""
    flops_unknown: str | None = None
    """What keeps a script's FLOPs from being counted, such as the name of a custom kernel."""
    backend: str | None = None
    replicas: int | None = None
    """How many groups of ranks work on samples of their own. Without it, every rank is taken to."""
    replicas_unknown: bool | None = None
    """Whether nothing in a script shows how its ranks divide the samples."""
    samples_unknown: bool | None = None
    """Whether some of a script's batches could not be counted."""
    samples_from_inputs: bool | None = None
    """Whether a script's samples are counted from its model's inputs, and so only in some of the steps."""
    gives_its_loss: bool | None = None
    """Whether the script hands each step's loss to `gputui.step`."""
    loss_shared_by: list[int] | None = None
    """The ranks whose shares add up to this rank's loss."""
    other_cards: list[str] | None = None
    """The UUIDs of the cards that the process uses beside its own device."""
    weights_digest: str | None = None
    """A hash of the weights after the last step, to tell whether all ranks agree."""
    held_gb: dict[str, float] | None = None
    """The VRAM of the weights, the gradients and the optimizers' state, just after an update."""
    backward_line: str | None = None
    """The line from which a script's backward pass starts."""
    cpu_by_choice: bool | None = None
    """Whether a script that trains on the CPU has hidden the GPUs, or uses one for something else."""
    batch_checksums: list[int] | None = None
    """Of the first batches that a script's DataLoader gave."""
    input_checksums: list[int] | None = None
    """Of the first inputs that its DDP model was given."""
    batches_line: str | None = None
    """The line at which those came."""
    decode_bytes_per_token: float | None = None
    """The weights and the cache that a decode step must read, over the tokens that it gives."""
    workload_revision: int | None = None
    """It goes up when a built-in workload gets faster, so that older runs keep their own references."""
    burst_tflops: float | None = None
    memory_gb_per_s: float | None = None
    to_device_gb_per_s: float | None = None
    to_host_gb_per_s: float | None = None
    product_error: float | None = None
    """The error of a matrix product against float64 on the CPU, as a share of what rounding allows."""
    all_reduce_mb: float | None = None
    all_reduce_ms: float | None = None
    all_reduce_wrong: int | None = None
    """How many of the sums that this rank got from an all-reduce were wrong."""
    warm_start: bool | None = None
    """Whether a preset's worker is a fork of the warm worker."""

    def known(self) -> dict[str, object]:
        """The fields that have a value."""
        return {name: value for name, value in self._asdict().items() if value is not None}
