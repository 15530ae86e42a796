"""Config: a run's validated settings. It is stored in meta.json, so fields are only added, with defaults."""

from typing import Any

import msgspec

from gputui.config.kinds import TRAITS, Kind, Traits
from gputui.config.schema import WORKLOADS, Profiling
from gputui.config.secrets import masked
from gputui.protocol.requests import ProfileKind
from gputui.protocol.speedups import AUTO

_SAME_START_S = 1.5
"""A process's start counts from the time of the boot, which moves a little as the clock is set."""


class Checks(msgspec.Struct, frozen=True):
    """The limits of a run's checks. None turns a check off."""

    max_loss_ratio: float | None = None
    max_peak_mem_gb: float | None = None
    max_step_drift_pct: float | None = None
    matches_cpu: bool | None = None
    max_final_loss: float | None = None
    max_logit_drift: float | None = None
    min_burst_pct: float | None = None
    min_sustained_pct: float | None = None
    min_bandwidth_pct: float | None = None
    max_stall_s: float | None = None
    warn_stall_s: float | None = None
    max_slowdown_pct: float | None = None
    max_mem_growth_pct: float | None = None
    learning: bool | None = None
    """Only False turns this one off, as the runs from before it have None."""


class SpeedSample(msgspec.Struct, frozen=True):
    """One run's speed and size."""

    median_step_ms: float
    throughput: float | None = None
    throughput_unit: str | None = None
    peak_mem_gb: float | None = None
    peak_ram_gb: float | None = None
    mean_step_ms: float | None = None
    warm_start: bool = False


class Baseline(msgspec.Struct, frozen=True):
    """An earlier run's figures, copied into the run that is gated on it, whose verdict then stands alone."""

    id: str
    samples: list[SpeedSample]
    settings: dict[str, str]
    parameters: int | None = None


class AttachedProcess(msgspec.Struct, frozen=True):
    """A process that gputui did not start. It is known by its id and its start time, as ids are reused."""

    pid: int
    started: float
    user: str | None = None
    command: list[str] = []
    """With its secrets masked."""
    cwd: str | None = None

    def is_same(self, pid: int, started: float) -> bool:
        return pid == self.pid and abs(started - self.started) < _SAME_START_S


class OnCpu(msgspec.Struct, frozen=True):
    steps: int | None
    params: dict[str, Any]
    checks: Checks
    ram_gb: float | None = None


class Config(msgspec.Struct, frozen=True, kw_only=True):
    preset: str | None = None
    description: str = ""
    workload: str | None = None
    steps: int | None = None
    params: dict[str, Any] = {}
    checks: Checks = Checks()
    device: str = "auto"
    on_cpu: OnCpu | None = None
    kind: Kind = "training"
    nproc: int | None = None
    """Ranks on each node, under torchrun. None runs one process without it."""
    nnodes: int = 1
    rendezvous: dict[str, str] = {}
    """torchrun's options, by their names."""
    command: list[str] | None = None
    """The user's command. In a stored run its tokens and passwords are masked."""
    file: str | None = None
    pattern: str | None = None
    profile: Profiling = Profiling()
    baseline: Baseline | None = None
    earlier: list[SpeedSample] = []
    """Under --repeat, the runs before this one."""
    earlier_unpassed: list[str] = []
    """Under --repeat, the ids of the runs before this one that did not pass."""
    notify: str | None = None
    """A shell's line to run when the run ends or stalls. A stored run has only its program's name."""
    speedups: list[str] = []
    """Those that a command was asked to run with. `auto` may be among them."""
    process: AttachedProcess | None = None

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]

    @property
    def has_built_in_workload(self) -> bool:
        return self.workload in WORKLOADS

    @property
    def cpu_ram_gb(self) -> float | None:
        """The RAM that the preset says it needs on a CPU."""
        return self.on_cpu.ram_gb if self.on_cpu else None

    @property
    def title(self) -> str:
        """The preset's name, or else that of the script or the file."""
        words = self.command or (self.process and self.process.command) or [self.file or "run"]
        script = next((word for word in words if word.endswith((".py", ".sh")) and " " not in word), words[0])
        return self.preset or script.rpartition("/")[2]

    def without_secrets(self) -> "Config":
        names = ("command", "params", "on_cpu", "baseline")
        return msgspec.structs.replace(self, **{name: masked(getattr(self, name)) for name in names})

    def without_repeats(self) -> "Config":
        """The settings for a run that stands by itself. The line for --notify was not stored."""
        return msgspec.structs.replace(self, earlier=[], earlier_unpassed=[], notify=None)

    def with_profile(self, kind: ProfileKind) -> "Config":
        """The settings for a run that looks for a fault. A profile slows it, so it is held to no baseline."""
        return msgspec.structs.replace(self, profile=Profiling(kind=kind), baseline=None)

    def with_auto(self) -> "Config":
        """The settings with --speedups auto as well. It may take more VRAM, so it is held to no baseline."""
        return msgspec.structs.replace(
            self, speedups=[AUTO, *self.speedups], profile=Profiling(), baseline=None
        )

    def for_device(self, kind: str) -> "Config":
        """The variant that runs on a device of this kind."""
        if kind == "cpu" and (cpu := self.on_cpu):
            return msgspec.structs.replace(
                self, steps=cpu.steps, params=cpu.params, checks=cpu.checks, on_cpu=None
            )
        return msgspec.structs.replace(self, on_cpu=None)
