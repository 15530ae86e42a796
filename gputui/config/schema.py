"""Each built-in workload's parameters, and the checks that apply to it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gputui.config.kinds import TRAITS, Kind, Traits
from gputui.protocol.requests import ProfileKind

Steps = Annotated[int, Meta(ge=1, le=2**31 - 1, description="steps to run")]
Nproc = Annotated[int | None, Meta(description="ranks on each node, under torchrun")]
RamGb = Annotated[float, Meta(gt=0, description="RAM that the CPU settings need")]
BatchSize = Annotated[int, Meta(ge=1, le=2**31 - 1, description="samples in a step")]
SeqLen = Annotated[int, Meta(ge=1, le=2**20, description="tokens in a sample")]
Width = Annotated[int, Meta(ge=1, le=2**20, description="size of the hidden state")]
Heads = Annotated[int, Meta(ge=1, description="attention heads")]
LearningRate = Annotated[float, Meta(ge=0, description="learning rate")]
ModelName = Annotated[str, Meta(min_length=1, description="a name on the hub, or a folder")]
Weights = Annotated[
    Literal["auto", "pretrained", "random"], Meta(description="auto is random if the hub is out of reach")
]


class Params(Struct, kw_only=True, frozen=True):
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1, description="seeds the weights and the data")] = 0


class TrainingParams(Params, kw_only=True, frozen=True):
    engine: Annotated[
        Literal["auto", "eager", "graph", "compile"], Meta(description="auto is graph on CUDA, else eager")
    ] = "auto"
    autotune: Annotated[bool, Meta(description="with engine=compile, spend minutes tuning kernels")] = False


class ComposedLossParams(TrainingParams, kw_only=True, frozen=True):
    model: ModelName = "Qwen/Qwen2.5-0.5B-Instruct"
    weights: Weights = "auto"
    dtype: Annotated[Literal["bf16", "fp32"], Meta(description="of the weights and Adam's state")] = "bf16"
    lr: LearningRate = 1e-5
    alpha_sdpo: Annotated[float, Meta(ge=0, description="weight of sdpo_jsd in the loss")] = 0.1
    beta_replay: Annotated[float, Meta(ge=0, description="weight of trace_replay_dpo in the loss")] = 0.05


class GptParams(TrainingParams, kw_only=True, frozen=True):
    batch_size: BatchSize = 32
    lr: LearningRate = 1e-3
    dtype: Annotated[Literal["bf16", "fp32"], Meta(description="bf16 is autocast on fp32 weights")] = "bf16"
    seq_len: SeqLen = 256
    layers: Annotated[int, Meta(ge=1, le=1024, description="transformer blocks")] = 4
    width: Width = 256
    heads: Heads = 4
    vocab_size: Annotated[int, Meta(ge=256, le=2**24, description="the text uses the first 256")] = 256

    def __post_init__(self) -> None:
        _check_heads(self.width, self.heads)


class HrmParams(TrainingParams, kw_only=True, frozen=True):
    tiered: Annotated[bool, Meta(description="park waiting activations in pinned host memory")] = False
    batch_size: BatchSize = 16
    lr: LearningRate = 1e-4
    dtype: Annotated[Literal["bf16", "fp32"], Meta(description="of the computation; weights are fp32")] = (
        "bf16"
    )
    seq_len: SeqLen = 128
    width: Width = 1024
    heads: Heads = 8
    layers: Annotated[int, Meta(ge=1, le=1024, description="blocks in each of H and L")] = 4
    h_cycles: Annotated[int, Meta(ge=1, le=1024, description="updates of H in a step")] = 2
    l_cycles: Annotated[int, Meta(ge=1, le=1024, description="updates of L for each of H")] = 2

    def __post_init__(self) -> None:
        _check_heads(self.width, self.heads)
        if self.width // self.heads % 2:
            raise ValueError(f"RoPE needs an even head size, and width / heads is {self.width // self.heads}")


class MlpParams(TrainingParams, kw_only=True, frozen=True):
    batch_size: BatchSize = 64
    lr: LearningRate = 1e-3


class InferenceParams(Params, kw_only=True, frozen=True):
    model: ModelName = "openai-community/gpt2"
    weights: Weights = "auto"
    dtype: Annotated[Literal["fp16", "bf16", "fp32"], Meta(description="of the weights")] = "fp16"
    batch_size: BatchSize = 1
    seq_len: SeqLen = 512
    new_tokens: Annotated[
        int, Meta(ge=0, le=2**20, description="to generate with a KV cache; 0 for none")
    ] = 0
    engine: Annotated[
        Literal["auto", "eager", "graph"], Meta(description="of decoding; auto is graph on CUDA, else eager")
    ] = "auto"


class CardParams(Params, kw_only=True, frozen=True):
    size: Annotated[int, Meta(ge=64, le=2**16, description="of the square matrices")] = 8192
    copy_mb: Annotated[int, Meta(ge=1, le=2**16, description="size of the bandwidth tests' buffers")] = 1000
    round_s: Annotated[float, Meta(gt=0, le=60, description="length of each step of the sustained test")] = (
        0.25
    )


def _check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise ValueError(f"width {width} is not a multiple of heads ({heads})")


Drift = Annotated[float | None, Meta(description="last third against first third")]
PeakMemory = Annotated[float | None, Meta(description="peak allocated VRAM")]
MatchesCpu = Annotated[bool, Meta(description="hold step 1 against an fp32 CPU pass")]


class SharedChecks(Struct, kw_only=True, frozen=True):
    warn_stall_s: Annotated[float | None, Meta(description="warn after so long with no step")] = 30.0
    max_stall_s: Annotated[float | None, Meta(description="end the run after so long with no step")] = 600.0
    max_slowdown_pct: Annotated[float | None, Meta(description="against --baseline")] = 20.0
    max_mem_growth_pct: Annotated[float | None, Meta(description="against --baseline")] = 10.0


class TrainingChecks(SharedChecks, kw_only=True, frozen=True):
    max_loss_ratio: Annotated[float | None, Meta(description="final loss over initial loss")] = 0.5
    max_final_loss: Annotated[float | None, Meta(description="the last step's loss")] = None
    max_peak_mem_gb: PeakMemory = None
    max_step_drift_pct: Drift = 25.0
    matches_cpu: MatchesCpu = True


class OwnTrainingChecks(TrainingChecks, kw_only=True, frozen=True):
    # Dropout would make a healthy model differ from its copy.
    matches_cpu: MatchesCpu = False


class InferenceChecks(SharedChecks, kw_only=True, frozen=True):
    max_logit_drift: Annotated[float | None, Meta(description="of any pass from the first")] = 0.01
    max_peak_mem_gb: PeakMemory = None
    max_step_drift_pct: Drift = 25.0


class CardChecks(SharedChecks, kw_only=True, frozen=True):
    min_burst_pct: Annotated[float | None, Meta(description="of the rated TFLOP/s")] = 50.0
    min_sustained_pct: Annotated[float | None, Meta(description="of the rated TFLOP/s")] = 40.0
    min_bandwidth_pct: Annotated[float | None, Meta(description="of the rated GB/s")] = 65.0


class CommandChecks(OwnTrainingChecks, kw_only=True, frozen=True):
    max_loss_ratio: Annotated[float | None, Meta(description="final loss over initial loss")] = None
    max_step_drift_pct: Drift = None
    max_stall_s: Annotated[float | None, Meta(description="end the run after so long with no step")] = None
    learning: Annotated[bool, Meta(description="fail a run that cannot have trained")] = True


class Profiling(Struct, kw_only=True, frozen=True):
    kind: ProfileKind | None = None
    wait: Annotated[int, Meta(ge=0, le=2**31, description="steps before the profiler starts")] = 5
    warmup: Annotated[int, Meta(ge=0, le=10_000, description="steps that it runs without recording")] = 1
    active: Annotated[int, Meta(ge=1, le=10_000, description="steps that it records")] = 3
    at_end: Annotated[bool, Meta(description="wait until the last steps")] = False
    operators: Annotated[bool, Meta(description="with nvtx, a range for each operator")] = False


@dataclass(frozen=True)
class WorkloadSchema:
    module: str
    """The module in gputui.workloads whose `build(params, context)` makes the workload."""
    params: type[Struct]
    checks: type[Struct] = TrainingChecks
    kind: Kind = "training"
    size_params: tuple[str, ...] = ()
    """The parameters that set how much work an item takes. Two presets that differ in one are other work."""
    needs_transformers: bool = False

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]


WORKLOADS = {
    "composed-loss": WorkloadSchema("composed_loss", ComposedLossParams, needs_transformers=True),
    "gpt": WorkloadSchema(
        "gpt", GptParams, size_params=("layers", "width", "heads", "seq_len", "vocab_size")
    ),
    "hrm": WorkloadSchema(
        "hrm", HrmParams, size_params=("layers", "width", "heads", "seq_len", "h_cycles", "l_cycles")
    ),
    "mlp": WorkloadSchema("mlp", MlpParams),
    "inference": WorkloadSchema(
        "inference",
        InferenceParams,
        InferenceChecks,
        "inference",
        size_params=("seq_len",),
        needs_transformers=True,
    ),
    "card": WorkloadSchema("card", CardParams, CardChecks, "card", size_params=("size",)),
}
OWN = WorkloadSchema("own", TrainingParams, OwnTrainingChecks)
"""The schema of a `file.py:function`, whose other parameters are those that its preset lists."""


class NoParams(Struct):
    pass


COMMAND = WorkloadSchema("", NoParams, CommandChecks, "command")
"""The schema of a command. Its parameters are those that its preset lists, and each replaces a `{NAME}`."""


def schema_of(workload: str | None) -> WorkloadSchema:
    return COMMAND if workload is None else WORKLOADS.get(workload, OWN)
