"""Following a run without the app: its output, a progress line, then the verdict."""

import itertools
import sys
import time
from importlib import import_module

from gputui.analysis import findings
from gputui.analysis.judge import warnings
from gputui.analysis.metrics.measure import measure
from gputui.analysis.verdict import Verdict
from gputui.cli import options, output
from gputui.cli.output import LOGGED_EVERY_S, ProgressDisplay
from gputui.report.text.lines import muted, strong, text
from gputui.report.text.terminal import Terminal
from gputui.report.views import speedups, status
from gputui.report.views.verdict import finding_line
from gputui.runs.folder import RunFolder
from gputui.runs.run import Run

_POLL_S = 0.05
_POLLS_FOR_A_REFRESH = 5
"""The other polls only relay the output and look for the end, as the job may need the processor."""


def follow(folder: RunFolder, node: int, as_json: bool) -> Run:
    """Relays a run's output and shows its progress until it has ended."""
    run = Run(folder)
    if not as_json:
        # While the workload starts, and not once it has ended.
        import_module("gputui.report.views.whole_run")
    relay = sys.stderr if as_json else sys.stdout
    tail, progress = folder.tail(folder.output_path(node)), ProgressDisplay()
    mid_line = False
    shown: set[str] = set()
    looked_at = time.monotonic()
    for poll in itertools.count():
        is_due = poll % _POLLS_FOR_A_REFRESH == 0 or not run.folder.is_live()
        if is_due:
            run.refresh()
        for chunk in tail.chunks():
            progress.clear()
            output.write(relay, chunk)
            mid_line = not chunk.endswith(b"\n")
        if not run.live:
            break
        # An unfinished line is most often the workload's own progress bar, and ours would overwrite it.
        if is_due and not mid_line:
            for sentence in speedups.beginnings(run):
                if sentence not in shown:
                    shown.add(sentence)
                    progress.say(strong("» ", "good") + text(sentence))
            for warning in warnings(run):
                if warning not in shown:
                    shown.add(warning)
                    progress.say(strong("! ", "warn") + text(warning))
            if time.monotonic() - looked_at > LOGGED_EVERY_S:
                looked_at = time.monotonic()
                for finding in findings.find(run, measure(run)):
                    if finding.kind not in shown:
                        shown.add(finding.kind)
                        progress.say(finding_line(finding))
            if run.is_stopping and not run.traits.is_attached:
                progress.show(status.progress(run) + muted("; a second Ctrl+C kills it"), "stopping")
            else:
                progress.show(status.progress(run), run.lead.stage.name if run.lead.stage else "")
        time.sleep(_POLL_S)
    progress.clear()
    if mid_line:
        output.write(relay, b"\n")
    return run


def print_verdict(run: Run, *, as_json: bool, run_was_followed: bool = False) -> Verdict:
    """After following a run, its exit code matters more than a text that nobody can read."""
    verdict = run.verdict()
    if as_json:
        options.print_json(verdict)
    else:
        from gputui.report.views.whole_run import report

        terminal = output.LossyTerminal(sys.stdout) if run_was_followed else Terminal(sys.stdout)
        terminal.print(report(run, verdict, terminal.width, color=terminal.color))
    return verdict
