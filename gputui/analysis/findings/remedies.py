"""The remedy of a finding on a command."""

from gputui.data.run import RunData
from gputui.protocol.speedups import SpeedUp, listed


def speedups(run: RunData, *names: SpeedUp) -> dict[str, str] | None:
    """The value for --speedups. None for a preset or a log, and for a run that has had them all."""
    new = [name for name in names if name not in run.config.speedups]
    return {"speedups": listed(new)} if run.config.command and run.from_log is False and new else None
