"""The three outcomes of a check."""

from gputui.runs.run import Run
from gputui.runs.verdict import Check

ON_CPU = "the run was on the CPU"


def made(
    name: str,
    holds: bool,
    detail: str,
    value: float | None = None,
    limit: float | None = None,
    unit: str = "",
) -> Check:
    return Check(name, "pass" if holds else "fail", value, limit, detail, unit)


def skip(name: str, why: str, limit: float | None = None, unit: str = "") -> Check:
    return Check(name, "skip", None, limit, why, unit)


def not_yet(run: Run, name: str, limit: float | None = None, unit: str = "") -> Check:
    """For a check whose evidence has not come: it still may, or the run ended first."""
    if run.live and not run.ended:
        return Check(name, "skip", None, limit, "the run is still going", unit, pending=True)
    return skip(name, "the run ended before it could be made", limit, unit)


def ran_all_steps(run: Run) -> bool:
    if run.config.workload is None:
        return all(node.exit and not (node.exit.code or node.exit.stopped) for node in run.nodes.values())
    return run.ended and run.lead.steps == run.config.steps
