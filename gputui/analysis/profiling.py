"""Whether a run can be profiled now, and which profile would explain its death."""

from gputui.analysis.failure import nans, recovery
from gputui.analysis.verdict import Verdict
from gputui.data.run import RunData
from gputui.protocol.requests import WHOLE_RUN_KINDS, ProfileKind


def why_cannot_profile(run: RunData) -> str | None:
    if not run.is_running:
        return "The run has ended. Start it again with --profile torch."
    if run.from_log or not run.traits.runs_here:
        return "These steps are read from printed text, so there is no torch to profile."
    if run.config.profile.kind in WHOLE_RUN_KINDS:
        return f"The run has --profile {run.config.profile.kind} throughout, and takes one profile at a time."
    return None if run.lead.steps else "There is no step to profile yet."


def explaining_profile(run: RunData, verdict: Verdict) -> ProfileKind | None:
    """The profile to run a job again with, after a NaN or a full card, unless it has had that one."""
    if not run.traits.runs_here or run.from_log:
        return None
    kind: ProfileKind | None = None
    deaths = [recovery.death_of(failure) for failure in run.failures]
    if verdict.cause and verdict.cause.kind == "oom":
        kind = "memory" if any(death and death.name == "card_memory" for death in deaths) else None
    elif nans.non_finite(run) or any(
        record.bad_by_step or record.gradients == "not_finite" for record in run.learning[-1:]
    ):
        kind = "nan" if run.traits.can_trace_nan else None
    return None if kind == run.config.profile.kind else kind
