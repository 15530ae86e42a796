"""The progress and the trials of `tune`."""

import statistics
from collections.abc import Sequence

from gputui.analysis.tuning.measurement import BASELINE, Measurement, SpeedUpSet, comparable_ms
from gputui.protocol.speedups import AUTO, listed
from gputui.report.text.lines import Line, Span, fit, join, meter, muted, pad, strong, table, text
from gputui.report.views.speedups import times
from gputui.trials.tune.timed_trial import TimedTrial, TrialState
from gputui.trials.tune.tuner import Tuner
from gputui.units import clock, milliseconds, plural

_STATES = {
    TrialState.TIMED: text("● timed", "accent"),
    TrialState.REPORTING: text("● timed", "accent"),
    TrialState.WARMING: muted("starting"),
    TrialState.WAITING: muted("waiting"),
}
_STATE_CELLS, _LONGEST_HARM = 8, 90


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
    name = text(f"chose {listed(trial.changes) or 'nothing'}" if trial.chose else label(trial.changes))
    if not trial.is_timed:
        return join([name, text(f"✗ {trial.failure}", "bad")])
    return join([name, strong(milliseconds(trial.step_ms)), muted(_gain([trial], earlier))])


def sets_table(tuner: Tuner, keys: dict[SpeedUpSet, Span], cells: int) -> list[Line]:
    """A row for each set that has been started, in that order. `keys` has the mark of its curve."""
    finished = [trial for trial in tuner.finished if trial.changes or trial.is_baseline]
    scouts = [trial for trial in tuner.running if trial.request.pace.choosing]
    others = [trial for trial in tuner.running if trial not in scouts]
    kept = frozenset(tuner.result.speedups)
    rows = [[[], muted("step"), muted("gain"), muted("runs"), [], muted("speed-ups")]]
    for changes in dict.fromkeys([BASELINE, *(trial.changes for trial in finished)]):
        trials = [trial for trial in finished if trial.changes == changes]
        step_ms, style = _mean_ms(trials), "good" if changes and changes == kept else "text"
        state = _state([trial for trial in others if trial.request.changes == changes])
        rows.append(
            [
                [keys.get(changes, Span(" "))],
                text(milliseconds(step_ms) if step_ms else ""),
                strong(_gain(trials, finished), style),
                muted(str(len(trials) or "")),
                [] if tuner.done else state,
                join([text(label(changes).replace(",", " "), style), _fault_text(tuner, changes, trials)]),
            ]
        )
    for scout in scouts:
        names = " ".join([AUTO, *listed(scout.request.changes).split(",")])
        rows.append([[], [], [], [], _state([scout]), text(names)])
    return table(rows, cells, "lrrr")


def _gain(trials: Sequence[Measurement], among: Sequence[Measurement]) -> str:
    """Over the baselines among these."""
    ours = [trial for trial in trials if trial.is_timed and trial.changes]
    baselines = [trial for trial in among if trial.is_baseline and trial.is_timed]
    if not (ours and baselines):
        return ""
    before, after = comparable_ms(baselines, ours), comparable_ms(ours, baselines)
    return times(statistics.geometric_mean(before) / statistics.geometric_mean(after))


def _fault_text(tuner: Tuner, changes: SpeedUpSet, trials: list[Measurement]) -> Line:
    reasons = [fault.reason for name, fault in tuner.search.blame.faults.items() if name in changes]
    reason = next(filter(None, [*(trial.failure for trial in trials), *reasons]), None)
    return fit(text(f"✗ {reason}", "bad"), _LONGEST_HARM) if reason else []


def _state(running: list[TimedTrial]) -> Line:
    states = {trial.state for trial in running}
    return pad(next((line for state, line in _STATES.items() if state in states), []), _STATE_CELLS)


def _mean_ms(trials: Sequence[Measurement]) -> float | None:
    step_ms = [trial.step_ms for trial in trials if trial.is_timed]
    return statistics.geometric_mean(step_ms) if step_ms else None
