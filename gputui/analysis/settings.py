"""A run reduced to what a comparison needs: its speed, and the settings and versions behind it."""

import shlex

import msgspec

from gputui.config.model import Config, Sample
from gputui.config.values import spell
from gputui.runs.verdict import Environment, Metrics, Verdict

VERSIONS = ("device", "driver", "cuda", "torch", "transformers", "python")


def sample_of(metrics: Metrics) -> Sample | None:
    if not metrics.median_step_ms or metrics.median_step_ms < 0:
        return None
    m = metrics
    return Sample(
        metrics.median_step_ms, m.throughput, m.throughput_unit, m.peak_mem_gb, m.peak_ram_gb, m.mean_step_ms
    )


def usable_sample(verdict: Verdict) -> Sample | None:
    """A run that died says nothing about speed. One that only missed a limit does."""
    return None if verdict.cause else sample_of(verdict.metrics)


def settings_of(config: Config, environment: Environment) -> dict[str, str]:
    command = shlex.join(config.command) if config.command and not config.params else None
    values = {"workload": config.workload, "command": command, "file": config.file, "steps": config.steps}
    values |= config.params
    # What the run really got, in place of what it asked for.
    ran = msgspec.structs.asdict(environment)
    values |= {key: ran[key] for key in ("engine", "dtype", "weights", "world_size", *VERSIONS) if ran[key]}
    return {key: spell(value) for key, value in values.items() if value is not None}


def differing(settings: list[dict[str, str]]) -> dict[str, list[str | None]]:
    """A version that a run died before telling is not a difference."""
    keys = dict.fromkeys(key for one in settings for key in one)
    columns = {key: [one.get(key) for one in settings] for key in keys}
    unknown = {key: {None} for key in (*VERSIONS, "world_size")}
    return {key: column for key, column in columns.items() if len(set(column) - unknown.get(key, set())) > 1}


def same_work(one: Config, other: Config) -> bool:
    """A workload of the user's own is the same in another checkout."""
    left, right = settings_of(one, Environment()), settings_of(other, Environment())
    return all(
        left.get(key, "").rpartition("/")[2] == right.get(key, "").rpartition("/")[2]
        for key in ("workload", "model")
    )
