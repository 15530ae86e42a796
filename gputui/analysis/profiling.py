"""Whether a run can be profiled now."""

from gputui.data.run import RunData


def why_not_now(run: RunData) -> str | None:
    if not run.live or run.ended:
        return "The run has ended. Start it again with --profile torch."
    if run.from_log or not run.traits.runs_here:
        return "These steps are read from printed text, so there is no torch to profile."
    return None if run.lead.steps else "There is no step to profile yet."
