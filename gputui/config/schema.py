"""Each built-in workload's parameters, and the checks that apply to it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

Steps = Annotated[int, Meta(ge=1, le=2**31 - 1, description="steps to run")]
RamGb = Annotated[float, Meta(gt=0, description="RAM that the CPU settings need")]
BatchSize = Annotated[int, Meta(ge=1, le=2**31 - 1, description="samples in a step")]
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
    seq_len: Annotated[int, Meta(ge=1, le=2**20, description="tokens in a sample")] = 256
    layers: Annotated[int, Meta(ge=1, le=1024, description="transformer blocks")] = 4
    width: Annotated[int, Meta(ge=1, le=2**20, description="size of the hidden state")] = 256
    heads: Annotated[int, Meta(ge=1, description="attention heads")] = 4
    vocab_size: Annotated[int, Meta(ge=256, le=2**24, description="the text uses the first 256")] = 256

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads ({self.heads})")


class TrainingChecks(Struct, kw_only=True, frozen=True):
    max_loss_ratio: Annotated[float | None, Meta(description="final loss over initial loss")] = 0.5
    max_peak_mem_gb: Annotated[float | None, Meta(description="peak allocated VRAM")] = None
    max_step_drift_pct: Annotated[float | None, Meta(description="last third against first third")] = 25.0
    matches_cpu: Annotated[bool, Meta(description="hold step 1 against an fp32 CPU pass")] = True


@dataclass(frozen=True)
class WorkloadSchema:
    module: str
    """In gputui.workloads. Its `build(params, context)` makes the workload."""
    params: type[Params]
    checks: type[Struct] = TrainingChecks


WORKLOADS = {
    "composed-loss": WorkloadSchema("composed_loss", ComposedLossParams),
    "gpt": WorkloadSchema("gpt", GptParams),
}
