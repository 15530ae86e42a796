"""The chart of `tune`, with the loss curve of each set of speed-ups."""

from typing import NamedTuple

import numpy as np

from gputui.analysis.tuning.measurement import BASELINE, SpeedUpSet, losses_of
from gputui.data.series import Floats, Series
from gputui.protocol.speedups import in_order
from gputui.report.charts.chart import Chart
from gputui.report.panels.panel import Panel, View, series_style
from gputui.report.text.lines import SERIES_STYLES, Span, muted
from gputui.report.views.tuning_trials import label
from gputui.trials.tune.timed_trial import TrialState
from gputui.trials.tune.tuner import Tuner


class DrawnLosses(NamedTuple):
    panel: Panel
    keys: dict[SpeedUpSet, Span]
    """The mark of each set that has a curve."""


def losses(tuner: Tuner, view: View) -> DrawnLosses:
    """The latest trial of each set. At the end, only that which was kept and one that did harm."""
    latest: dict[SpeedUpSet, Floats] = {BASELINE: np.empty(0)}
    latest |= {
        trial.changes: trial.losses for trial in tuner.finished if len(trial.losses) and not trial.chose
    }
    scouts = {trial.changes: trial.losses for trial in tuner.finished if trial.chose and len(trial.losses)}
    latest |= {changes: values for changes, values in scouts.items() if changes not in latest}
    timed = {
        trial.request.changes: losses_of(trial.run)
        for trial in tuner.running
        if trial.state is TrialState.TIMED and not trial.request.pace.choosing
    }
    shown = list(latest | timed)
    if tuner.done and (kept := frozenset(in_order(tuner.result.speedups))):
        faults = tuner.search.blame.faults
        harmful = {name for name, fault in faults.items() if fault.outcome == "changes_results"}
        shown = [BASELINE, kept, *[changes for changes in shown if changes & harmful][:1]]
    shown = [BASELINE, *shown[1:][1 - len(SERIES_STYLES) :]]
    drawn = {
        changes: max(latest.get(changes, np.empty(0)), timed.get(changes, np.empty(0)), key=len)
        for changes in shown
    }
    # A faster set makes more steps, which have nothing to be compared with.
    baselines = [drawn[BASELINE], *(trial.losses for trial in tuner.finished if trial.is_baseline)]
    longest_baseline, longest_curve = max(map(len, baselines)), max(map(len, drawn.values()))
    end = max(min(longest_baseline, longest_curve), 2)
    curves, keys, caption = [], {}, []
    for index, changes in enumerate(shown):
        values = drawn[changes][:end]
        series = Series.of(np.arange(1.0, len(values) + 1), values)
        curves.append(view.curve(series, index, series_style(index)))
        key = view.key(index, series_style(index), f" {label(changes)}")
        keys[changes] = key[0]
        caption.append(key)
    if not any(len(curve.x) for curve in curves):
        return DrawnLosses(Panel(name="Loss", why_empty="The baseline is starting…"), keys)
    chart = Chart(curves=curves[::-1], x_range=(0, end), log=view.log)
    readings = [
        muted("the latest run of each set, smoothed" if view.smooth else "the latest run of each set")
    ]
    return DrawnLosses(
        Panel(name="Loss", readings=readings, chart=chart, caption=caption if tuner.done else []), keys
    )
