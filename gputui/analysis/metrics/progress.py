"""A job's total steps, current epoch and time left, from the most trusted source that has them."""

import math
from typing import NamedTuple

from gputui import events
from gputui.analysis.metrics import speedups
from gputui.data.run import RunData
from gputui.protocol.reporters import EXACT_PROGRESS_SOURCES, ProgressSource

_MIN_RECENT_STEPS = 200
_MAX_RECENT_STEPS = 50_000
_ROUNDING = 0.05
"""How far off a total may be that comes from a bar with rounded counts."""


class Total(NamedTuple):
    steps: int
    is_estimate: bool


class CurrentEpoch(NamedTuple):
    number: int
    """Counted from 1."""
    total: int | None
    last_step: int | None
    """The step with which it ends."""
    steps: int | None


def total(run: RunData) -> Total | None:
    """The step at which the job is to end. One that the run itself has disproved is left out."""
    if run.config.steps and (run.traits.has_worker or run.config.steps >= run.lead.steps):
        return Total(run.config.steps, is_estimate=False)
    for record in _by_trust(run):
        steps = _total_by(run, record)
        is_sure = bool(record.by in EXACT_PROGRESS_SOURCES and record.total_steps)
        if steps and (steps >= run.lead.steps if is_sure else _is_believable(run, steps)):
            return Total(steps, is_estimate=not (is_sure or (run.ended and steps == run.lead.steps)))
    return None


def epoch(run: RunData) -> CurrentEpoch | None:
    records, steps = _by_trust(run), run.lead.steps
    length = _steps_per_epoch(run)
    planned = next((record for record in records if record.total_epochs), None)
    counted = next((record for record in records if record.epoch), None)
    last = _total_by(run, planned) if planned else None
    if planned and planned.total_epochs and length and last and last >= steps and not planned.epoch:
        to_come = (last - steps) // length
        if to_come < planned.total_epochs:
            return CurrentEpoch(
                planned.total_epochs - to_come, planned.total_epochs, last - to_come * length, length
            )
    if not (counted and counted.epoch):
        printed = run.progress.get(ProgressSource.PRINTED)
        if not (printed and length and steps) or planned:
            return None
        number = math.ceil(steps / length)
        return CurrentEpoch(number, None, number * length, length)
    number, first = counted.epoch, (counted.epoch_step or 1) + run.steps_before
    if counted.by == ProgressSource.LOADER and run.steps_before:
        if not length or run.steps_before % length:
            return None  # Its loader has started afresh, so its passes are not the job's epochs.
        number += run.steps_before // length
    ends_at = first + length - 1 if length and counted.epoch_step and first + length > steps else None
    return CurrentEpoch(number, counted.total_epochs, ends_at, length)


def seconds_to(run: RunData, step: int) -> float | None:
    """At the mean pace of enough recent steps to take in the evaluations and checkpoints between them."""
    timed_ms = speedups.settled_ms(run).y
    count = max(_MIN_RECENT_STEPS, 2 * (_steps_per_epoch(run) or 0), len(timed_ms) // 2)
    recent_ms = timed_ms[-min(count, _MAX_RECENT_STEPS) :]
    return (step - run.lead.steps) * float(recent_ms.mean()) / 1000 if len(recent_ms) else None


def _by_trust(run: RunData) -> list[events.Progress]:
    return [run.progress[by] for by in ProgressSource if by in run.progress]


def _steps_per_epoch(run: RunData) -> int | None:
    """A printed count can be a step late, as in a GAN's first round, so the loader's corrects it."""
    lengths = {record.by: record.steps_per_epoch for record in _by_trust(run) if record.steps_per_epoch}
    best, of_the_loader = next(iter(lengths.values()), None), lengths.get(ProgressSource.LOADER)
    return of_the_loader if best and of_the_loader and abs(best - of_the_loader) == 1 else best


def _total_by(run: RunData, record: events.Progress) -> int | None:
    length = _steps_per_epoch(run)
    is_corrected = (
        record.total_epochs
        and record.steps_per_epoch not in (None, length)
        and record.by == ProgressSource.PRINTED
    )
    if record.total_steps and not (is_corrected and not record.steps_before):
        has_its_own_count = run.steps_before and record.steps_before
        return record.total_steps + (record.steps_before or 0 if has_its_own_count else run.steps_before)
    return record.total_epochs * length if record.total_epochs and length else None


def _is_believable(run: RunData, steps: int) -> bool:
    if run.ended and run.exit and not (run.exit.stopped or run.exit.code):
        return steps == run.lead.steps
    # A bar over a loader ends with its epoch, and says nothing of those to come.
    loader = run.progress.get(ProgressSource.LOADER)
    epoch_steps = (loader and loader.steps_per_epoch) or 0
    is_one_epoch = math.isclose(steps - run.steps_before, epoch_steps, rel_tol=_ROUNDING)
    return steps >= run.lead.steps and not is_one_epoch
