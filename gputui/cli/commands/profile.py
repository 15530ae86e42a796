"""`gputui profile`."""

import sys
import time

import click

from gputui.cli import completers
from gputui.errors import UsageError
from gputui.protocol.requests import LIVE_PROFILE_KINDS, ProfileKind


@click.command()
@click.argument("reference", metavar="RUN", shell_complete=completers.runs)
@click.argument("kind", type=click.Choice(LIVE_PROFILE_KINDS), default="torch")
def profile(reference: str, kind: ProfileKind) -> None:
    """Profile the next few steps of a live run, and print the result."""
    from gputui.analysis.profiling import why_cannot_profile
    from gputui.events import Notice
    from gputui.report.panels.panel import View
    from gputui.report.text.terminal import Terminal
    from gputui.report.views.profile import summary
    from gputui.runs import store
    from gputui.runs.run import Run

    run = Run(store.find(reference))
    if problem := why_cannot_profile(run):
        raise UsageError(problem)
    answered = len(run.profile_answers)
    run.folder.request_profile(kind)
    while len(run.profile_answers) == answered:
        if not run.live:
            raise UsageError("The run ended before it could be profiled.")
        time.sleep(0.1)
        run.refresh()
    if isinstance(answer := run.profile_answers[-1], Notice):
        raise UsageError(answer.text)
    terminal = Terminal(sys.stdout)
    terminal.print(summary(run, terminal.width, View(color=terminal.color)))
