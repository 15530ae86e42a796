"""Builders for a check's outcomes: passed or failed, skipped, and not yet made."""

from gputui.analysis.verdict import Check
from gputui.data.run import RunData
from gputui.protocol.notices import why_no_pass

ON_CPU = "the run was on the CPU"
ONLY_A_LOG = "a log does not show it"


def judged(
    name: str,
    holds: bool,
    detail: str,
    value: float | None = None,
    limit: float | None = None,
    unit: str = "",
) -> Check:
    """A check that could be made: a pass if it `holds`, and else a failure."""
    return Check(name, "pass" if holds else "fail", value, limit, detail, unit)


def skip(name: str, why: str, limit: float | None = None, unit: str = "") -> Check:
    return Check(name, "skip", None, limit, why, unit)


def not_yet(run: RunData, name: str, limit: float | None = None, unit: str = "") -> Check:
    """A skip for a check whose evidence has not come. It is pending if the evidence still may."""
    if run.is_running:
        return Check(name, "skip", None, limit, "the run is still going", unit, pending=True)
    return skip(name, "the run ended before it could be made", limit, unit)


def why_losses_are_missing(run: RunData) -> str | None:
    """The reason, if a notice says that some losses were not seen. One of them may have been a NaN."""
    return next(filter(None, (why_no_pass(notice.topic) for notice in run.notices)), None)


def ran_all_steps(run: RunData) -> bool:
    if run.exact_steps is None:
        return all(node.exit and not (node.exit.code or node.exit.stopped) for node in run.nodes.values())
    return run.ended and run.lead.steps == run.exact_steps
