"""Which panels a run has."""

from collections.abc import Callable
from functools import partial

from gputui.report import machine_panels, step_panels
from gputui.report.panel import Panel, View
from gputui.runs.run import Run
from gputui.runs.verdict import Metrics

PanelMaker = Callable[[Run, Metrics, View], Panel]


def main_panels(run: Run) -> list[PanelMaker]:
    return [step_panels.loss, step_panels.step_time, machine_panels.memory, machine_panels.utilization]


def all_panels(run: Run) -> list[PanelMaker]:
    return main_panels(run) + [partial(step_panels.other, name) for name in step_panels.other_series(run)]
