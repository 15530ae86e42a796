"""The progress, the trials and the result of `tune`."""

import re
import statistics
from collections.abc import Sequence

from gputui.analysis.tuning.measurement import BASELINE, Measurement, SpeedUpSet
from gputui.protocol.speedups import listed
from gputui.report.text.lines import (
    Line,
    Span,
    fit,
    hanging,
    join,
    meter,
    muted,
    pad,
    strong,
    table,
    text,
    wrap,
)
from gputui.report.views.speedups import ratio_text, times
from gputui.trials.tune.result import TriedOutcome, TuneResult
from gputui.trials.tune.timed_trial import TrialState
from gputui.trials.tune.tuner import Tuner
from gputui.units import clock, milliseconds, number, plural, quantity

_OUTCOMES: dict[TriedOutcome, tuple[str, str]] = {
    "kept": ("✓ kept", "good"),
    "changes_results": ("✗ changes results", "bad"),
    "failed": ("✗ failed", "bad"),
    "no_gain": ("○ no gain", "text"),
    "not_tried": ("– not tried", "muted"),
    "not_applicable": ("– does not apply", "muted"),
}
_STATES = {
    TrialState.TIMED: text("● timed", "accent"),
    TrialState.WARMING: muted("starting"),
    TrialState.WAITING: muted("waiting"),
}
_STATE_CELLS, _LONGEST_HARM = 8, 90
_ABOUT_A_TRACKER = re.compile(r"(?i)mlflow|wandb")
_TRACKER_HINT = "If it works by itself, the cause may be that a trial's wandb and MLflow start empty."
_MORE_TIME = "A larger --budget may find more."
_WORTH_SAYING_S = 0.5


def label(changes: SpeedUpSet) -> str:
    return listed(changes) or "baseline"


def progress(tuner: Tuner) -> Line:
    spent = muted(f"{clock(tuner.elapsed_s)} of {clock(tuner.budget.total_s)}")
    count = plural(len(tuner.finished), "trial")
    if tuner.done:
        return join([text("stopped" if tuner.stopped else "done"), muted(count), spent])
    bar = meter(tuner.elapsed_s / tuner.budget.total_s, 10)
    stage = text("stopping" if tuner.stopped else tuner.purpose)
    return join([bar, spent, stage, muted(f"{count} done") if tuner.finished else []])


def trial_line(trial: Measurement, earlier: Sequence[Measurement]) -> Line:
    """The line that is printed for a trial when it ends."""
    if not trial.is_timed:
        return join([text(label(trial.changes)), text(f"✗ {trial.failure}", "bad")])
    baseline_ms = _mean_ms([other for other in earlier if not other.changes])
    gain = muted(times(baseline_ms / trial.step_ms)) if baseline_ms and trial.changes else []
    return join([text(label(trial.changes)), strong(milliseconds(trial.step_ms)), gain])


def sets_of(tuner: Tuner) -> list[SpeedUpSet]:
    """Each set that has been started, in that order."""
    started = [trial.changes for trial in tuner.finished] + [trial.request.changes for trial in tuner.running]
    return list(dict.fromkeys([BASELINE, *started]))


def sets_table(tuner: Tuner, keys: dict[SpeedUpSet, Span], cells: int) -> list[Line]:
    """A row for each set. `keys` has the mark of its curve."""
    baseline_ms = _mean_ms([trial for trial in tuner.finished if not trial.changes])
    best = frozenset(tuner.result.speedups) if tuner.done else tuner.search.best
    rows = [[[], muted("step"), muted("gain"), muted("runs"), [], muted("speed-ups")]]
    for changes in sets_of(tuner):
        trials = [trial for trial in tuner.finished if trial.changes == changes]
        step_ms, style = _mean_ms(trials), "good" if changes and changes == best else "text"
        gain = times(baseline_ms / step_ms) if baseline_ms and step_ms and changes else ""
        name = text(label(changes).replace(",", " "), style)
        rows.append(
            [
                [keys.get(changes, Span(" "))],
                text(milliseconds(step_ms) if step_ms else ""),
                strong(gain, style),
                muted(str(len(trials) or "")),
                [] if tuner.done else pad(_state(tuner, changes), _STATE_CELLS),
                join([name, _fault_text(tuner, changes, trials)]),
            ]
        )
    return table(rows, cells, "lrrr")


def _fault_text(tuner: Tuner, changes: SpeedUpSet, trials: list[Measurement]) -> Line:
    fault = tuner.search.evidence.faults.get(changes)
    reason = fault.reason if fault else next((trial.failure for trial in trials if trial.failure), None)
    return fit(text(f"✗ {reason}", "bad"), _LONGEST_HARM) if reason else []


def _state(tuner: Tuner, changes: SpeedUpSet) -> Line:
    states = {trial.state for trial in tuner.running if trial.request.changes == changes}
    return next((line for state, line in _STATES.items() if state in states), [])


def _mean_ms(trials: Sequence[Measurement]) -> float | None:
    step_ms = [trial.step_ms for trial in trials if trial.is_timed]
    return statistics.geometric_mean(step_ms) if step_ms else None


def headline(result: TuneResult, cells: int) -> list[Line]:
    lines = _outcome(result, cells)
    if names := result.lower_precision:
        hint = f"`tune --lower-precision` also tries {' and '.join(names)}, which could gain more."
        lines += wrap(muted(hint), cells)
    return lines


def _outcome(result: TuneResult, cells: int) -> list[Line]:
    if result.failure:
        hint = wrap(muted(_TRACKER_HINT), cells) if _ABOUT_A_TRACKER.search(result.failure) else []
        return (
            hanging(strong("✗ ", "bad"), strong("It cannot be tuned. ", "bad") + text(result.failure), cells)
            + hint
        )
    if not result.speedups:
        return wrap(_nothing_kept(result), cells)
    steps = f"{number(result.baseline_step_ms)} → {number(result.tuned_step_ms)} ms a step"
    if not (result.confirmed and result.interval):
        found = strong(f"About {times(result.speedup)} faster so far", "warn") + text(f": {steps}. ")
        doubt = (
            f"Not confirmed: it was stopped before the proof, with {result.steps_compared:,} steps compared."
        )
        return wrap(found + text(doubt), cells)
    low, high = (ratio_text(end, like=result.speedup) for end in result.interval)
    found = strong(f"{times(result.speedup)} faster", "good") + text(f" ({low} to {high}): {steps}. ")
    return wrap(found + text(f"The losses agree over {result.steps_compared:,} steps."), cells)


def _nothing_kept(result: TuneResult) -> Line:
    if result.baseline_step_ms is None:
        why = "It was stopped" if result.stopped else "The budget ended"
        return strong(f"{why} before the baseline had been timed.", "warn")
    so_far = (
        " before it was stopped" if result.stopped else " within the budget" if result.out_of_time else ""
    )
    step = f" A step takes {milliseconds(result.baseline_step_ms)}."
    hint = muted(f" {_MORE_TIME}") if result.out_of_time else []
    return strong(f"No speed-up was proved{so_far}.") + text(step) + hint


def tried_table(result: TuneResult, cells: int) -> list[Line]:
    rows = []
    for tried in sorted(result.tried, key=lambda row: list(_OUTCOMES).index(row.outcome)):
        word, style = _OUTCOMES[tried.outcome]
        if tried.outcome == "not_tried" and tried.speedup:
            word = "– not proved"
        is_quiet = style == "muted"
        rows.append(
            [
                text(word, style, bold=tried.outcome == "kept"),
                muted(tried.name) if is_quiet else strong(tried.name),
                text(times(tried.speedup)) if tried.speedup else [],
                text(tried.reason) if style == "bad" else muted(tried.reason),
            ]
        )
    return table(rows, cells, "llr")


def costs(result: TuneResult, cells: int, *more_rows: list[Line]) -> list[Line]:
    """What the speed-ups cost, and what the proof does not cover. Further rows line up with these."""
    if not result.speedups:
        return table(more_rows, cells)
    rows = [("start-up", _start_up(result))]
    if result.baseline_peak_mem_gb and result.tuned_peak_mem_gb:
        rows.append(
            (
                "peak VRAM",
                f"{number(result.baseline_peak_mem_gb)} → {quantity(result.tuned_peak_mem_gb, 'GB')}",
            )
        )
    proof = f"{result.pairs} fresh runs a side, in turns. " if result.confirmed else ""
    if result.epoch_ends_timed is False:
        proof += "The end of an epoch was not timed. "
    rows.append(("proof", f"{proof}A short trial cannot vouch for the final accuracy."))
    if result.out_of_time:
        rows.append(("budget", f"It ended before the search did. {_MORE_TIME}"))
    return table([*([muted(name), text(detail)] for name, detail in rows), *more_rows], cells)


def _start_up(result: TuneResult) -> str:
    usual_s, first_s = result.startup_s or 0, result.first_startup_s or 0
    more = f"under {_WORTH_SAYING_S}" if usual_s < _WORTH_SAYING_S else number(usual_s, 2)
    message = f"{more} s more, which pays after {plural(max(result.pays_after_steps or 0, 1), 'step')}"
    if first_s > 1.5 * usual_s + 2:
        message += f"; the first compiling took {number(first_s, 2)} s"
    return message


def code(result: TuneResult) -> list[Line]:
    """The lines are never wrapped or indented, so that they can be copied."""
    return [text(line) for line in result.code.splitlines()]


def report(result: TuneResult, cells: int) -> list[Line]:
    lines = headline(result, cells)
    if result.baseline_step_ms is not None:
        lines += [[], *tried_table(result, cells)]
    if result.command:
        lines += [[], *costs(result, cells), [], muted("Run it:  ") + strong(result.command, "accent")]
    if result.code:
        lines += [[], muted("Or put these lines at the top of the script:"), [], *code(result)]
    return lines
