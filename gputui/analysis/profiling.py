"""Whether a run can be profiled now."""

from gputui.runs.run import Run


def why_not_now(run: Run) -> str | None:
    if not run.live or run.ended:
        return "The run has ended. Start it again with --profile torch."
    if run.from_log or run.config.file:
        return "These steps are read from printed text, so there is no torch to profile."
    return None if run.lead.steps else "There is no step to profile yet."
