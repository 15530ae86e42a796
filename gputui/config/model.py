"""What a run was asked to do. It is stored in meta.json, so fields are only ever added, with defaults."""

from typing import Any

import msgspec


class Checks(msgspec.Struct, frozen=True):
    """The limits of a run's checks. None turns a check off."""

    max_loss_ratio: float | None = None
    max_peak_mem_gb: float | None = None
    max_step_drift_pct: float | None = None
    matches_cpu: bool | None = None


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

    def for_device(self, kind: str) -> "Config":
        """The variant that runs on a device of this kind."""
        if kind == "cpu" and (cpu := self.on_cpu):
            return msgspec.structs.replace(
                self, steps=cpu.steps, params=cpu.params, checks=cpu.checks, on_cpu=None
            )
        return msgspec.structs.replace(self, on_cpu=None)
