"""The losses of `tune`'s trials, laid over each other."""

from typing import NamedTuple

import numpy as np

from gputui.analysis.tuning.measurement import BASELINE, Changes, losses_of
from gputui.data.series import Floats, Series
from gputui.report.charts.chart import Chart
from gputui.report.panels.panel import Panel, View, series_ink
from gputui.report.text.lines import SERIES_INKS, Span, muted
from gputui.report.views.tuning import label
from gputui.trials.tune.timed_trial import TrialState
from gputui.trials.tune.tuner import Tuner


class DrawnLosses(NamedTuple):
    panel: Panel
    keys: dict[Changes, Span]
    """The mark of each set that has a curve."""


def losses(tuner: Tuner, view: View) -> DrawnLosses:
    """The latest trial of each set. Once a proof is under way, only its runs and those that did harm."""
    latest: dict[Changes, Floats] = {BASELINE: np.empty(0)}
    latest |= {one.changes: one.losses for one in tuner.finished if len(one.losses)}
    timed = {
        one.request.changes: losses_of(one.run) for one in tuner.running if one.state is TrialState.TIMED
    }
    shown = list(latest | timed)
    if proof := tuner.search.proof:
        harmful = [
            one for one, fault in tuner.search.evidence.faults.items() if fault.outcome == "changes_results"
        ]
        shown = [BASELINE, proof.changes, *sorted(harmful, key=len)[:1]]
    shown = [BASELINE, *shown[1:][1 - len(SERIES_INKS) :]]
    # A faster set makes more steps, which have nothing to be compared with.
    end = max(
        [2, *(len(one.losses) for one in tuner.finished if not one.changes), len(timed.get(BASELINE, ()))]
    )
    curves, keys, caption = [], {}, []
    for index, changes in enumerate(shown):
        values = max(latest.get(changes, np.empty(0)), timed.get(changes, np.empty(0)), key=len)[:end]
        series = Series()
        series.extend(list(range(1, len(values) + 1)), values.tolist())
        curves.append(view.curve(series, index, series_ink(index)))
        key = view.key(index, series_ink(index), f" {label(changes)}")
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
