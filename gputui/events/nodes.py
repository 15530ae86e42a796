"""The records that a recorder writes about its machine and its workload."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gputui.events.base import NodeRecord, with_optional_fields
from gputui.protocol.series import GpuSeries, HostSeries

if TYPE_CHECKING:
    _GpuFields = NodeRecord
    _HostFields = NodeRecord
else:
    _GpuFields = with_optional_fields(NodeRecord, {str(one): one.value_type for one in GpuSeries})
    _HostFields = with_optional_fields(NodeRecord, {str(one): one.value_type for one in HostSeries})


class Stall(NodeRecord, kw_only=True):
    """Says that no rank has ended a step for this many seconds."""

    step: int
    seconds: float
    fatal: bool = False


class Host(NodeRecord, kw_only=True):
    name: str
    cores: int
    ram_bytes: int
    driver: str | None = None
    nvml_problem: str | None = None


class HostSample(_HostFields, kw_only=True):
    """One value of each HostSeries that could be read."""

    @classmethod
    def of(cls, t: float, readings: Mapping[HostSeries, Any]) -> "HostSample":
        return cls(t=t, **{str(series): value for series, value in readings.items()})

    def get(self, series: HostSeries) -> float | None:
        value: float | None = getattr(self, series)
        return value


class Gpu(NodeRecord, kw_only=True):
    index: int
    uuid: str
    name: str
    memory_bytes: int | None = None
    power_limit_w: float | None = None
    pcie_max_width: int | None = None


class GpuSample(_GpuFields, kw_only=True):
    """One value of each GpuSeries that could be read."""

    index: int
    lost: bool = False
    """Whether the card has fallen off the bus."""

    @classmethod
    def of(cls, t: float, index: int, readings: Mapping[GpuSeries, Any]) -> "GpuSample":
        return cls(t=t, index=index, **{str(series): value for series, value in readings.items()})

    def get(self, series: GpuSeries) -> float | None:
        value: float | None = getattr(self, series)
        return value


class Stopping(NodeRecord, kw_only=True):
    """The user has asked the workload to end, and the recorder waits for it."""

    grace_s: float | None = None
    """After how long it is killed. None means that it may take as long as it needs."""
    signal: str | None = None
    """The signal that was passed on to it, if that is how it was asked."""


class Exit(NodeRecord, kw_only=True):
    code: int
    """The workload's exit code, or minus the signal that ended it."""
    stopped: bool = False
    killed: bool = False
    """Whether the recorder had to kill it."""
