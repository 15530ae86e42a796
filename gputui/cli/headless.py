"""Following a run without the app: its output, a progress line, then the verdict."""

import sys
import time
from importlib import import_module

from gputui.analysis import findings
from gputui.analysis.judge import warnings
from gputui.analysis.metrics.measurer import measure
from gputui.analysis.verdict import Verdict
from gputui.cli import options, outlet
from gputui.report.text.lines import Line, fit, muted, strong, text
from gputui.report.text.terminal import Terminal, as_ascii, is_unicode
from gputui.report.views import status
from gputui.report.views.verdict import finding_line
from gputui.runs.folder import RunFolder
from gputui.runs.run import Run
from gputui.runs.tail import Tail

_POLL_S = 0.05
_LOGGED_EVERY_S = 5.0


class _Lossy(Terminal):
    def write(self, value: str) -> None:
        text = value if is_unicode(self._stream) else as_ascii(value)
        outlet.write(self._stream, text.encode(errors="replace"))


class Progress:
    """A headless run's progress, on stderr.

    On a terminal, one line that is redrawn. In a log, a line for each stage and then fewer and fewer.
    """

    def __init__(self) -> None:
        self._terminal = _Lossy(sys.stderr)
        self._drawn = False
        self._stage = ""
        self._started = self._logged_at = time.monotonic()

    def show(self, line: Line, stage: str) -> None:
        now = time.monotonic()
        if self._terminal.interactive:
            self._terminal.write(f"\r{self._terminal.styled(fit(line, self._terminal.width - 1))}\x1b[K")
            self._drawn = True
        elif stage != self._stage or now - self._logged_at > max(_LOGGED_EVERY_S, (now - self._started) / 20):
            self._terminal.print([line])
            self._stage, self._logged_at = stage, now

    def clear(self) -> None:
        if self._drawn:
            self._terminal.write("\r\x1b[K")
            self._drawn = False

    def say(self, line: Line) -> None:
        self.clear()
        self._terminal.print([line])


def follow(folder: RunFolder, node: int, as_json: bool) -> Run:
    """Relays a run's output and shows its progress until it has ended."""
    run = Run(folder)
    if not as_json:
        # While the workload starts, and not once it has ended.
        import_module("gputui.report.views.whole_run")
    _follow(run, node, to_stderr=as_json)
    return run


def print_verdict(run: Run, *, as_json: bool, run_was_followed: bool = False) -> Verdict:
    """After following a run, its exit code matters more than a text that nobody can read."""
    verdict = run.verdict()
    if as_json:
        options.print_json(verdict)
    else:
        from gputui.report.views.whole_run import report

        terminal = _Lossy(sys.stdout) if run_was_followed else Terminal(sys.stdout)
        terminal.print(report(run, verdict, terminal.width, color=terminal.color))
    return verdict


def _follow(run: Run, node: int, *, to_stderr: bool) -> None:
    relay = sys.stderr if to_stderr else sys.stdout
    output, progress = Tail(run.folder.output_path(node)), Progress()
    mid_line = False
    said: set[str] = set()
    looked_at = time.monotonic()
    while True:
        run.refresh()
        for chunk in output.chunks():
            progress.clear()
            outlet.write(relay, chunk)
            mid_line = not chunk.endswith(b"\n")
        if not run.live:
            break
        # An unfinished line is most often the workload's own progress bar, and ours would overwrite it.
        if not mid_line:
            for warning in warnings(run):
                if warning not in said:
                    said.add(warning)
                    progress.say(strong("! ", "warn") + text(warning))
            if time.monotonic() - looked_at > _LOGGED_EVERY_S:
                looked_at = time.monotonic()
                for finding in findings.find(run, measure(run)):
                    if finding.kind not in said:
                        said.add(finding.kind)
                        progress.say(finding_line(finding))
            if run.is_stopping:
                progress.show(status.progress(run) + muted("; a second Ctrl+C kills it"), "stopping")
            else:
                progress.show(status.progress(run), run.lead.stage.name if run.lead.stage else "")
        time.sleep(_POLL_S)
    progress.clear()
    if mid_line:
        outlet.write(relay, b"\n")
