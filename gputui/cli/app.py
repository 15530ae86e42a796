"""Opens the Textual app from a command, and prints each watched run's outcome once it has closed."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from gputui.report.text.lines import gap, hanging, text
from gputui.report.text.marks import status_mark
from gputui.report.text.terminal import Terminal
from gputui.runs.folder import RunFolder
from gputui.runs.run_list import load_verdict

if TYPE_CHECKING:
    from gputui.tui.screens.base import BaseScreen


def open_app(
    folder: RunFolder | None = None,
    *,
    started: bool = False,
    device: str = "auto",
    screen: "Callable[[], BaseScreen] | None" = None,
) -> int:
    """Runs the app. Returns the exit code of a run that was `started` from the command line, or else 0."""
    from gputui.tui.app import GpuTui

    app = GpuTui(folder, device=device, screen=screen)
    app.run()
    terminal, code = Terminal(sys.stdout), app.return_code or 0
    for watched in app.watched:
        if not watched.meta_path.exists():
            continue
        verdict = load_verdict(watched)
        message = still_going(watched) if verdict.status == "running" else verdict.headline
        terminal.print(hanging(status_mark(verdict.status) + gap(2), text(message), terminal.width))
        if started and watched is folder:
            code = code or verdict.exit_code
    if folder and started:
        from gputui.cli import notifying

        notifying.wait_for_runs([folder])
    return code


def still_going(folder: RunFolder) -> str:
    return f"The run goes on. Watch it with `gputui show {folder.meta.id}`."
