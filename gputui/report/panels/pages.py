"""Which panels a run has, and on which page."""

from collections.abc import Callable
from functools import partial

from gputui.analysis.metrics.table import Metrics
from gputui.config.kinds import Kind
from gputui.data.run import RunData
from gputui.protocol.series import Role, StepSeries, with_role
from gputui.report.panels import machine, steps, workloads
from gputui.report.panels.panel import Panel, View

MOST_PER_PAGE = 6
_USUAL_PER_PAGE = 4

PanelMaker = Callable[[RunData, Metrics, View], Panel]

_MACHINE = (machine.memory, machine.utilization)
MAIN_PANELS: dict[Kind, tuple[PanelMaker, ...]] = {
    "training": (steps.loss, steps.step_time, *_MACHINE),
    "inference": (workloads.throughput, partial(steps.step_time, name="Latency"), *_MACHINE),
    "card": (workloads.products, workloads.bandwidth, *_MACHINE),
    "command": (steps.loss, steps.step_time, *_MACHINE),
    "log": (steps.loss, steps.step_time),  # A log says nothing about this machine.
}


def main_panels(run: RunData) -> list[PanelMaker]:
    return list(MAIN_PANELS[run.config.kind])


def pages(run: RunData) -> list[list[PanelMaker]]:
    """The panels of each page. The tiers, and what a script logs, join the main panels on the first."""
    lead = run.lead
    tiers: list[PanelMaker] = [workloads.tiers] if len(lead.series[StepSeries.HOST_TIER_GB]) else []
    logged: list[PanelMaker] = [
        partial(steps.single, name, "")
        for name, series in lead.logged.items()
        if len(series) and name not in (lead.facts.channels or ())
    ]
    ours: list[PanelMaker] = [
        partial(steps.single, name, name.unit) for name in with_role(Role.CHARTED) if len(lead.series[name])
    ]
    panels = [*main_panels(run), *tiers, *logged, *ours]
    featured = len(tiers) + (len(logged) if run.traits.features_logged else 0)
    first = min(_USUAL_PER_PAGE + featured, MOST_PER_PAGE)
    later = range(first, len(panels), _USUAL_PER_PAGE)
    return [panels[:first], *(panels[start : start + _USUAL_PER_PAGE] for start in later)]
