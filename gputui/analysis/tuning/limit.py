"""How far a tuned step is from the GPU's own time for it, and what only a change to the script could gain."""

from typing import Literal

from msgspec import Struct

from gputui.analysis.tuning.measurement import Measurement
from gputui.protocol.kernels import KernelKind
from gputui.protocol.trials import LargerBatch, StepProfile

_WORTH_A_CHANGE = 1.1
_WORTH_ANOTHER_BATCH_SIZE = 1.3
"""That one changes the training."""


class ScriptChange(Struct, frozen=True):
    kind: Literal["micro_batch", "batch_size", "data", "pauses", "syncs"]
    what: str
    speedup: float
    is_upper_bound: bool
    """Otherwise it is an estimate, from what was measured with the change."""


class SpeedLimit(Struct, frozen=True, kw_only=True):
    """The parts add up to `step_ms`. They are those of the one trial that was profiled."""

    step_ms: float
    gpu_ms: float | None
    """None with no GPU. `host_ms` then has all the computing."""
    data_ms: float
    host_ms: float
    pause_ms: float
    changes: list[ScriptChange]


def limit_of(trial: Measurement) -> SpeedLimit | None:
    if trial.profile is None:
        return None
    busy_ms, pause_ms = trial.profile.busy_ms, trial.pause_ms or 0
    gpu_ms = min(busy_ms or 0, trial.usual_ms)
    # The loop may wait for data while the GPU still works on the step before.
    data_ms = min(trial.data_ms, trial.usual_ms - gpu_ms)
    host_ms = trial.usual_ms - gpu_ms - data_ms
    changes = []

    def add(kind: Literal["data", "pauses", "syncs"], what: str, saved_ms: float) -> None:
        speedup = trial.step_ms / max(trial.step_ms - saved_ms, 1e-9)
        if speedup >= _WORTH_A_CHANGE:
            changes.append(ScriptChange(kind, what, speedup, is_upper_bound=kind != "pauses"))

    add("data", "Prepare the data ahead of time, or on the GPU", data_ms)
    add("pauses", "Evaluate, save or start an epoch half as often", pause_ms / 2)
    if lines := [line.rpartition("/")[2] for line in trial.profile.sync_lines]:
        # The host and the GPU would work at the same time.
        add("syncs", f"Do not wait for the GPU in every step, as at {', '.join(lines)}", min(host_ms, gpu_ms))
    if trial.larger_batch:
        saved_ms = _saved_by(trial.larger_batch, trial.profile, gpu_ms, host_ms)
        changes += _batch_changes(trial.larger_batch, trial.step_ms / (trial.step_ms - saved_ms))
    return SpeedLimit(
        step_ms=trial.step_ms,
        gpu_ms=None if busy_ms is None else gpu_ms,
        data_ms=data_ms,
        host_ms=host_ms,
        pause_ms=pause_ms,
        changes=sorted(changes, key=lambda change: (change.is_upper_bound, -change.speedup)),
    )


def _saved_by(larger: LargerBatch, profile: StepProfile, gpu_ms: float, host_ms: float) -> float:
    """For the samples of one of today's steps. The host's time is taken to go by the number of passes."""
    update_ms = min(profile.kinds_ms.get(KernelKind.OPTIMIZER, 0), gpu_ms)
    fewer = 1 - 1 / larger.factor
    saved_ms = (gpu_ms - update_ms) * (1 - larger.gpu_share) + fewer * host_ms
    return saved_ms + (fewer * update_ms if larger.passes == 1 else 0)


def _batch_changes(larger: LargerBatch, speedup: float) -> list[ScriptChange]:
    rows, memory = larger.rows * larger.factor, f"in about {larger.peak_gb:.2g} GB"
    if larger.passes == 1:
        what = (
            f"Train on batches of {rows:,} in place of {larger.rows:,}, {memory}, which changes the training"
        )
        return [ScriptChange("batch_size", what, speedup, False)] * (speedup >= _WORTH_ANOTHER_BATCH_SIZE)
    passes = larger.passes // larger.factor
    what = (
        f"Make a step {'one pass' if passes == 1 else f'{passes} passes'} of {rows:,} rows in place of "
        f"{larger.passes} of {larger.rows:,}, {memory}"
    )
    return [ScriptChange("micro_batch", what, speedup, False)] * (speedup >= _WORTH_A_CHANGE)
