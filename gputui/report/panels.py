"""Which panels a run has."""

from collections.abc import Callable
from functools import partial

from gputui.report import machine_panels, step_panels, workload_panels
from gputui.report.panel import Panel, View
from gputui.runs.run import Run
from gputui.runs.verdict import Metrics

MOST_PER_PAGE = 6

PanelMaker = Callable[[Run, Metrics, View], Panel]


def main_panels(run: Run) -> list[PanelMaker]:
    by_kind: dict[str, list[PanelMaker]] = {
        "inference": [workload_panels.throughput, step_panels.step_time],
        "card": [workload_panels.products, workload_panels.bandwidth],
    }
    first = by_kind.get(run.config.kind, [step_panels.loss, step_panels.step_time])
    return [*first, machine_panels.memory, machine_panels.utilization]


def featured_panels(run: Run) -> list[PanelMaker]:
    """Those that join the main ones on the first page."""
    return [workload_panels.tiers] if len(run.lead.series["host_tier_gb"]) else []


def pages(run: Run) -> list[list[PanelMaker]]:
    panels = featured_panels(run) + [
        partial(step_panels.other, name) for name in step_panels.other_series(run)
    ]
    beside = min(len(featured_panels(run)), MOST_PER_PAGE - 4)
    rest = panels[beside:]
    return [main_panels(run) + panels[:beside], *(rest[at : at + 4] for at in range(0, len(rest), 4))]
