"""The charts of a comparison, with a curve for each run."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gputui.analysis.compare import goals
from gputui.analysis.compare.goals import Goal
from gputui.analysis.metrics import logged, loss
from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.protocol.series import GpuSeries, HostSeries, StepSeries
from gputui.report.charts.canvas import Curve
from gputui.report.charts.chart import Chart
from gputui.report.panels.panel import Panel, View, series_style
from gputui.report.text.lines import muted
from gputui.units import GB

MAX_CURVES = 8


def overlays(runs: Sequence[RunData], view: View, *, by_time: bool, goal: Goal | None = None) -> list[Panel]:
    """Four panels. The metric that the runs are ranked by comes first, and the last one makes room."""
    runs = runs[:MAX_CURVES]
    on_gpu = any(len(run.lead.series[StepSeries.PEAK_MEM_GB]) or run.used_cards for run in runs)

    def panel(
        name: str, unit: str, pick: Callable[[RunData], Series], *, sampled: bool = False, scale: float = 1
    ) -> Panel:
        curves = [
            _placed(view.curve(pick(run), index, series_style(index), scale=scale), run, sampled, by_time)
            for index, run in enumerate(runs)
        ]
        if not any(len(curve.x) for curve in curves):
            return Panel(name=name, why_empty="None of these runs has it.")
        end = max(float(curve.x.max(initial=0)) for curve in curves)
        include = () if not unit else (0, 100) if unit == "%" else (0,)
        chart = Chart(
            curves=curves, x_range=(0, end), seconds=by_time, include=include, log=view.log and not sampled
        )
        return Panel(name=name, readings=[muted(unit)] if unit else [], chart=chart)

    def busy(run: RunData) -> Series:
        return run.used_cards[0].series[GpuSeries.BUSY_PCT] if run.used_cards else Series()

    first = [
        panel("Loss", "", loss.curve),
        panel("Step time", "ms", lambda run: run.lead.timed_ms),
    ]
    if goal and any(len(_logged(run, goal)) for run in runs):
        first.insert(0, panel(goal.name, "", lambda run: _logged(run, goal)))
    if on_gpu:
        vram = panel("VRAM", "GB at peak", lambda run: run.lead.series[StepSeries.PEAK_MEM_GB])
        return [*first, vram, panel("GPU busy", "%", busy, sampled=True)][:4]
    ram = panel(
        "RAM", "GB", lambda run: run.nodes[0].series[HostSeries.RAM_BYTES], sampled=True, scale=1 / GB
    )
    cpu = panel("CPU", "%", lambda run: run.nodes[0].series[HostSeries.CPU_PCT], sampled=True)
    return [*first, ram, cpu][:4]


def _logged(run: RunData, goal: Goal) -> Series:
    curves = logged.curves(run)
    name = goals.logged_name(goal.name, curves) if goal.name != goals.LOSS else None
    return curves[name] if name else Series()


def _placed(curve: Curve, run: RunData, sampled: bool, by_time: bool) -> Curve:
    """Moves a curve from the axis that it was recorded on to the one asked for."""
    if not (sampled or by_time):
        return curve
    steps, times = run.lead.series[StepSeries.TIME].outline()
    if len(steps) < 2:
        return replace(curve, x=curve.x[:0], y=curve.y[:0])
    if not sampled:
        return replace(curve, x=np.interp(curve.x, steps, times) - times[0])
    during = (curve.x >= times[0]) & (curve.x <= times[-1])
    x = curve.x[during] - times[0] if by_time else np.interp(curve.x[during], times, steps)
    return replace(curve, x=x, y=curve.y[during])
