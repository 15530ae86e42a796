"""Which panels a run has."""

from collections.abc import Callable
from functools import partial

from gputui.report import machine_panels, step_panels, workload_panels
from gputui.report.panel import Panel, View
from gputui.runs.run import Run
from gputui.runs.verdict import Metrics

MOST_PER_PAGE = 6
_ROUTINE = ("lr", "grad_norm")

PanelMaker = Callable[[Run, Metrics, View], Panel]


def main_panels(run: Run) -> list[PanelMaker]:
    by_kind: dict[str, list[PanelMaker]] = {
        "inference": [workload_panels.throughput, step_panels.step_time],
        "card": [workload_panels.products, workload_panels.bandwidth],
    }
    first = by_kind.get(run.config.kind, [step_panels.loss, step_panels.step_time])
    # A log says nothing about this machine.
    return first if run.config.file else [*first, machine_panels.memory, machine_panels.utilization]


def pages(run: Run) -> list[list[PanelMaker]]:
    """The tiers, and what a script has chosen to log, join the main panels on the first page."""
    names = sorted(step_panels.other_series(run), key=lambda name: name in _ROUTINE)
    panels: list[PanelMaker] = [workload_panels.tiers] if len(run.lead.series["host_tier_gb"]) else []
    featured = len(panels) + (sum(name not in _ROUTINE for name in names) if run.config.command else 0)
    panels += [partial(step_panels.other, name) for name in names]
    beside = 2 if run.config.file else min(featured, MOST_PER_PAGE - 4)
    rest = panels[beside:]
    return [main_panels(run) + panels[:beside], *(rest[at : at + 4] for at in range(0, len(rest), 4))]
