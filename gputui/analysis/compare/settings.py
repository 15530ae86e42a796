"""A run reduced to what a comparison needs: its speed, and the settings and versions behind it."""

import shlex
from typing import TYPE_CHECKING

import msgspec

from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Environment, Verdict
from gputui.config.run_config import Config, SpeedSample
from gputui.config.values import format_value
from gputui.protocol.speedups import AUTO

if TYPE_CHECKING:
    from gputui.data.run import RunData

VERSIONS = ("device", "driver", "cuda", "torch", "transformers", "python")


def environment_of(run: "RunData") -> Environment:
    """The device and the software that a run had."""
    facts, device, host = run.lead.facts, run.lead.device, run.nodes[0].host
    asked = [name for name in run.config.speedups if name != AUTO]
    return Environment(
        device=device.name if device and device.name else None,
        device_kind=device.kind if device and device.name else None,
        compute_capability=device.compute_capability if device else None,
        driver=host.driver if host else None,
        cuda=device.cuda if device else None,
        torch=device.torch if device else None,
        transformers=facts.transformers,
        python=device.python if device else None,
        gputui=run.meta.gputui,
        world_size=device.world_size if device else None,
        host=host.name if host else None,
        engine=facts.engine,
        dtype=facts.dtype,
        weights=facts.weights,
        backend=facts.backend,
        # Until a script says which it has taken, those that were asked for stand in.
        speedups=asked if facts.speedups is None and run.is_running else facts.speedups or [],
    )


def sample_of(metrics: Metrics) -> SpeedSample | None:
    if not metrics.median_step_ms or metrics.median_step_ms < 0:
        return None
    is_counted = not metrics.throughput_from_inputs  # A second pass over a batch could pass for more samples.
    return SpeedSample(
        median_step_ms=metrics.median_step_ms,
        throughput=metrics.throughput if is_counted else None,
        throughput_unit=metrics.throughput_unit if is_counted else None,
        peak_mem_gb=metrics.peak_mem_gb,
        peak_ram_gb=metrics.peak_ram_gb,
        mean_step_ms=metrics.mean_step_ms,
        warm_start=bool(metrics.warm_start),
    )


def usable_sample(verdict: Verdict) -> SpeedSample | None:
    """A run's speed, unless it died. One that only missed a limit still counts."""
    return None if verdict.cause else sample_of(verdict.metrics)


def settings_of(config: Config, environment: Environment) -> dict[str, str]:
    command = shlex.join(config.command) if config.command and not config.params else None
    values = {"workload": config.workload, "command": command, "file": config.file, "steps": config.steps}
    values |= config.params
    # What the run really got, in place of what it asked for.
    ran = msgspec.structs.asdict(environment)
    values |= {key: ran[key] for key in ("engine", "dtype", "weights", "world_size", *VERSIONS) if ran[key]}
    values["speedups"] = ",".join(environment.speedups) or None
    return {key: format_value(value) for key, value in values.items() if value is not None}


def differing(settings: list[dict[str, str]]) -> dict[str, list[str | None]]:
    """The settings that are not the same for all runs.

    A version that a run did not report is no difference.
    """
    keys = dict.fromkeys(key for of_run in settings for key in of_run)
    columns = {key: [of_run.get(key) for of_run in settings] for key in keys}
    unknown = {key: {None} for key in (*VERSIONS, "world_size")}
    return {key: column for key, column in columns.items() if len(set(column) - unknown.get(key, set())) > 1}
