"""The records of a run's events file. docs/run-folder.md describes the format."""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

FORMAT = 1

CauseKind = Literal["nan", "oom", "exception", "signal", "stall", "no_gpu", "model"]
ProfileKind = Literal["torch", "python", "nvtx"]

_MOST_RANKS = 2**17
_Index = Annotated[int, Meta(ge=0, lt=_MOST_RANKS)]


class Record(msgspec.Struct, tag_field="type", tag=str.lower, kw_only=True, omit_defaults=True):
    t: Annotated[float, Meta(ge=0, le=1e11)]
    """Unix time."""


class RankRecord(Record, kw_only=True):
    """Sent by a training process."""

    rank: _Index = 0


class NodeRecord(Record, kw_only=True):
    """Written by a recorder."""

    node: _Index = 0


class Stage(RankRecord, kw_only=True):
    """What the workload is busy with: importing, downloading, loading, warming up, training..."""

    name: str
    detail: str = ""
    done_bytes: int | None = None
    total_bytes: int | None = None


class Device(RankRecord, kw_only=True):
    """The device that a rank took, and the software around it."""

    kind: str
    name: str
    uuid: str | None = None
    compute_capability: Annotated[str, Meta(pattern=r"^\d+\.\d+$")] | None = None
    memory_bytes: int | None = None
    torch: str | None = None
    cuda: str | None = None
    python: str | None = None
    world_size: Annotated[int, Meta(ge=1, le=_MOST_RANKS)] = 1
    host: str | None = None


class Facts(RankRecord, kw_only=True):
    """What the workload has learnt about itself. Later records fill in or replace single fields."""

    engine: str | None = None
    dtype: str | None = None
    """Of the weights or, under autocast, of the computation."""
    weights: Literal["pretrained", "random"] | None = None
    weights_device: str | None = None
    missing_weights: list[str] | None = None
    transformers: str | None = None
    parameters: int | None = None
    model_load_s: float | None = None
    items_per_step: float | None = None
    """On this rank."""
    item: str | None = None
    """What is counted, in the plural: tokens, samples."""
    channels: dict[str, float] | None = None
    """The parts of the loss, and the weight of each."""
    cpu_reference: dict[str, float] | None = None
    """Step 1's losses from an fp32 pass on the CPU."""
    fp32_matrices: bool | None = None
    """Whether most of a script's weights are matrices in fp32."""
    weights_changed_pct: float | None = None
    """By step 1's update."""
    flops_per_step: float | None = None
    """On this rank."""
    backend: str | None = None
    weights_digest: str | None = None
    """After the last step, to tell whether all ranks agree."""
    burst_tflops: float | None = None
    memory_gb_per_s: float | None = None
    to_device_gb_per_s: float | None = None
    to_host_gb_per_s: float | None = None
    product_error: float | None = None
    """A sample of a matrix product against float64 on the CPU, as a share of what rounding allows."""


class Notice(RankRecord, kw_only=True):
    """Something the user must know to read the result, such as a fallback."""

    topic: str
    text: str


class Steps(RankRecord, kw_only=True):
    """Some steps, as columns. A step may come again with series that were not ready the first time."""

    step: list[Annotated[int, Meta(ge=1, le=2**53)]]
    series: dict[str, list[float | None]]
    from_log: bool = False
    """Read from printed text. Steps that the probe saw replace these."""

    @property
    def only_left_over(self) -> bool:
        """A loss whose update never came is no sign that the probe sees the steps."""
        return "unfinished_loss" in self.series and not {"time", "step_ms"} & self.series.keys()

    def __post_init__(self) -> None:
        if any(len(column) != len(self.step) for column in self.series.values()):
            raise ValueError("a column's length differs from the number of steps")
        if not math.isfinite(sum(filter(None, self.series.get("time", ())))):
            raise ValueError("a step's time is not finite")


class Operator(msgspec.Struct):
    """An operator or a kernel. Its figures are for one step."""

    name: str
    kernel: bool
    calls: float
    self_cpu_ms: float
    cpu_ms: float
    self_device_ms: float
    device_ms: float


class Call(msgspec.Struct):
    """A node of a call tree that is listed depth first."""

    depth: int
    name: str
    where: str
    ms: float
    own: bool
    """In the user's code."""


class Profile(RankRecord, kw_only=True):
    kind: ProfileKind
    first_step: int
    steps: int
    split_ms: dict[str, float] = {}
    """A step's computation, communication, copies and idle time."""
    operators: list[Operator] = []
    syncs: dict[str, float] = {}
    """How often in a step each source line waited for the device."""
    strategy: str | None = None
    calls: list[Call] = []
    files: list[str] = []
    """In the run's `profiles` folder."""

    @property
    def has_kernels(self) -> bool:
        return any(row.kernel for row in self.operators)

    def working_pct(self, usual_ms: float | None) -> float | None:
        """Of a step without the profiler, which slows the host and would make the device look idler."""
        if not (usual_ms and self.has_kernels):
            return None
        working_ms = sum(ms for part, ms in self.split_ms.items() if part != "idle")
        return min(100 * working_ms / usual_ms, 100)

    def share_pct(self, part: str) -> float | None:
        total_ms = sum(self.split_ms.values())
        return 100 * self.split_ms.get(part, 0) / total_ms if total_ms > 0 else None


class Failure(RankRecord, kw_only=True):
    kind: CauseKind
    message: str
    step: int | None = None
    stack: str | None = None


class Stack(RankRecord, kw_only=True):
    """Where a rank's main thread was when the recorder asked."""

    text: str


class Stall(NodeRecord, kw_only=True):
    """No rank has ended a step for this long."""

    step: int
    seconds: float
    fatal: bool = False


class Host(NodeRecord, kw_only=True):
    name: str
    cores: int
    ram_bytes: int
    driver: str | None = None
    nvml_problem: str | None = None


class HostSample(NodeRecord, kw_only=True):
    """The workload's processes, added up."""

    cpu_pct: float | None = None
    """Of all the cores that the workload may use."""
    ram_bytes: int | None = None
    heap_bytes: int | None = None
    """What they have allocated, touched or not. Unlike RAM, it does not grow as a buffer fills."""


class Gpu(NodeRecord, kw_only=True):
    index: int
    uuid: str
    name: str
    memory_bytes: int | None = None
    power_limit_w: float | None = None
    pcie_max_width: int | None = None


class GpuSample(NodeRecord, kw_only=True):
    index: int
    busy_pct: float | None = None
    sm_pct: float | None = None
    tensor_pct: float | None = None
    dram_pct: float | None = None
    used_bytes: int | None = None
    power_w: float | None = None
    energy_j: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None
    clock_events: int | None = None
    """NVML's bit mask of the reasons why the clock is held back."""
    lost: bool = False
    processes: int | None = None
    """That compute on the card."""
    own_processes: int | None = None
    """Those of them known to be the workload's. In a container NVML's ids may match none."""
    pcie_width: int | None = None
    ecc_errors: int | None = None
    """Uncorrected, since the driver was loaded."""
    remapped_rows: int | None = None
    remap_unfinished: bool | None = None
    """A row's remapping has failed, or waits for a reset."""


class Exit(NodeRecord, kw_only=True):
    code: int
    """The workload's exit code, or minus the signal that ended it."""
    stopped: bool = False


Routine = Steps | GpuSample | HostSample
"""The records that keep coming."""
_FromRank = Stage | Device | Facts | Notice | Steps | Profile | Failure | Stack
Event = _FromRank | Stall | Host | HostSample | Gpu | GpuSample | Exit

# Lax, so that the strings "nan", "inf" and "-inf" are read as floats.
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event, strict=False)


def decode(line: bytes) -> Event | None:
    """The record on a line, or None if the line is damaged."""
    try:
        return _decoder.decode(line)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def to_json(value: object, *, pretty: bool = False) -> bytes:
    """JSON that keeps NaN and inf, as strings. msgspec alone writes null, and a lost NaN is a false PASS."""
    data = msgspec.json.encode(_spell_non_finite(msgspec.to_builtins(value)))
    return msgspec.json.format(data, indent=2) if pretty else data


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_non_finite(item) for item in value]
    return value
