"""The speed-ups that gputui can apply to a user's script."""

from __future__ import annotations

from collections.abc import Iterable

from gputui.protocol.names import Name


class SpeedUp(Name):
    def __init__(self, name: str, summary: str) -> None:
        self.summary = summary

    WORKERS = "workers", "more DataLoader workers, which stay between epochs, and pinned memory"
    CACHE_DATA = "cache_data", "the samples of a dataset that draws nothing, kept in RAM"
    TF32 = "tf32", "fp32 matrix products on the tensor cores"
    CUDNN_BENCHMARK = "cudnn_benchmark", "cuDNN tries its convolutions, and takes the fastest"
    FUSED_OPTIMIZER = "fused_optimizer", "the optimizer's update in one kernel"
    ATTENTION = "attention", "the attention kernel that is fastest for the script's shapes"
    NO_CHECKPOINTING = "no_checkpointing", "no activation checkpointing for batches that fit without it"
    BF16 = "bf16", "the model's training calls under autocast"
    CHANNELS_LAST = "channels_last", "images laid out as convolutions read them fastest"
    COMPILE = "compile", "the model's training calls through torch.compile"
    REPLAY = "replay", "passes and updates launched as CUDA graphs, with no compiler"
    CUDA_GRAPHS = "cuda_graphs", "compile and replay together"


AUTO = "auto"
"""In place of names: the run itself tries those of TRIED_BY_AUTO, and keeps what is faster."""
TRIED_BY_AUTO = frozenset(
    {
        SpeedUp.WORKERS,
        SpeedUp.CACHE_DATA,
        SpeedUp.FUSED_OPTIMIZER,
        SpeedUp.ATTENTION,
        SpeedUp.NO_CHECKPOINTING,
        SpeedUp.CHANNELS_LAST,
        SpeedUp.REPLAY,
    }
)
"""They keep the precision, need no compiler, and can be switched on and off in the middle of a run."""
TIMED_BY_AUTO = TRIED_BY_AUTO - {SpeedUp.ATTENTION}
"""`attention` times its own kernels. Without it the plain steps would be timed while cuDNN makes its plans,
which would flatter every gain."""
LOWER_PRECISION = frozenset({SpeedUp.TF32, SpeedUp.BF16})
"""Those that change the maths. No short trial can show that a model ends up as good."""
DEFAULT_BUDGET_MINUTES = 10
"""For the search that `tune` makes among them."""


def in_order(names: Iterable[str]) -> list[SpeedUp]:
    """The members that have these names, each once, in the order of their declaration."""
    wanted = set(names)
    return [speedup for speedup in SpeedUp if speedup in wanted]


def listed(names: Iterable[str]) -> str:
    """The names in one word, as --speedups takes them."""
    return ",".join(in_order(names))
