"""A profiler's result."""

import msgspec
from msgspec import field

from gputui.events.base import RankRecord
from gputui.protocol.requests import ProfileKind


class Operator(msgspec.Struct):
    """An operator or a kernel. Its figures are for one step."""

    name: str
    kernel: bool
    calls: float
    self_cpu_ms: float
    cpu_ms: float
    self_device_ms: float
    device_ms: float
    kind: str | None = None
    """The kind of work that most of its time went to."""


class ModuleTime(msgspec.Struct):
    """A module's time in one step, without that of its parts."""

    name: str
    type: str
    forward_ms: float
    backward_ms: float

    @property
    def ms(self) -> float:
        return self.forward_ms + self.backward_ms


class Call(msgspec.Struct):
    """A node of a call tree that is listed depth first."""

    depth: int
    name: str
    where: str
    ms: float
    own: bool
    """Whether it is in the user's code."""


class Profile(RankRecord, kw_only=True):
    kind: ProfileKind
    first_step: int
    steps: int
    split_ms: dict[str, float] = field(default_factory=dict)
    """A step's computation, communication, copies and idle time."""
    operators: list[Operator] = field(default_factory=list)
    kinds_ms: dict[str, float] = field(default_factory=dict)
    """The time of a step's kernels, or on a CPU of its operators, by kind. Older profiles have none."""
    modules: list[ModuleTime] = field(default_factory=list)
    syncs: dict[str, float] = field(default_factory=dict)
    """How often in a step each source line waited for the device."""
    strategy: str | None = None
    calls: list[Call] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """The names of its files in the run's `profiles` folder."""
    modules_gb: dict[str, float] = field(default_factory=dict)
    lines_gb: dict[str, float] = field(default_factory=dict)
    """The modules and the lines that hold the most VRAM, the largest first."""
    at_oom: bool = False
    """Whether those are from the moment when the card ran out."""

    @property
    def has_kernels(self) -> bool:
        return any(row.kernel for row in self.operators)

    def working_pct(self, usual_ms: float | None) -> float | None:
        """The device's working time as a share of a usual step.

        A profiled step would make the device look idler than it is, since the profiler slows the host.
        """
        if not (usual_ms and self.has_kernels):
            return None
        working_ms = sum(ms for part, ms in self.split_ms.items() if part != "idle")
        return min(100 * working_ms / usual_ms, 100)

    def share_pct(self, part: str) -> float | None:
        total_ms = sum(self.split_ms.values())
        return 100 * self.split_ms.get(part, 0) / total_ms if total_ms > 0 else None
