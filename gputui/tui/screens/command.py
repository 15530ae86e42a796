"""The dialog for typing a command to start, or choosing a recent one."""

import os
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input

from gputui.config import presets, shell_line
from gputui.config.resolve import resolve
from gputui.config.run_config import Config
from gputui.errors import UsageError
from gputui.recorder import launch
from gputui.report.text.lines import Line, fit, muted, shortened, strong, text, wrap
from gputui.runs.run_list import RecentCommand
from gputui.tui.screens.dialogs import Dialog, frame
from gputui.tui.widgets.lines import Lines


class TypedCommand(NamedTuple):
    config: Config
    launch_options: launch.LaunchOptions


class CommandDialog(Dialog[TypedCommand]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "choose(1)", show=False),
        Binding("down", "choose(-1)", show=False),
    ]

    def __init__(self, recent: list[RecentCommand]) -> None:
        super().__init__()
        self._recent = recent
        self._chosen: int | None = None
        """The recent command that the line came from, and whose folder it runs in."""
        self._problem: str | None = None
        self._entry = Input(placeholder="python train.py", compact=True, select_on_focus=False)
        self._above, self._below = Lines(self._recent_lines), Lines(self._lines)

    def compose(self) -> ComposeResult:
        key_hints = f"{'↑↓ recent  ' if self._recent else ''}enter start  esc cancel"
        yield frame("Start a command", key_hints, self._above, self._entry, self._below)

    def action_choose(self, by: int) -> None:
        """Either arrow starts at the latest command, as ↑ does in a shell."""
        index = 0 if self._chosen is None else min(self._chosen + by, len(self._recent) - 1)
        self._chosen = index if self._recent and index >= 0 else None
        if self._recent:
            self._entry.value = "" if self._chosen is None else self._recent[self._chosen].line
            self._entry.action_end()
        self._above.redraw()
        self._below.redraw()

    def on_input_changed(self, event: Input.Changed) -> None:
        event.stop()
        self._problem = None
        if not self._entry.value:
            self._chosen = None
        self._above.redraw()
        self._below.redraw()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        """A line that cannot start stays, to be corrected."""
        event.stop()
        line = self._entry.value
        try:
            words = shell_line.split_line(line)
            launch.check_command(words, self._folder)
        except UsageError as error:
            self._problem = str(error)
            self._below.redraw()
            return
        launch_options = launch.LaunchOptions(shell_line.script_name(line), cwd=self._folder)
        self.answer(TypedCommand(resolve(presets.of_command(words)), launch_options))

    @property
    def _folder(self) -> str:
        return os.getcwd() if self._chosen is None else self._recent[self._chosen].cwd

    def _lines(self, cells: int) -> list[Line]:
        lines = [muted(f"in {shortened(self._folder, cells - 3)}")]
        if self._problem:
            lines += wrap(text(self._problem, "bad"), cells)
        return lines

    def _recent_lines(self, cells: int) -> list[Line]:
        """The latest is nearest to the line below."""
        lines = []
        for index, recent in enumerate(self._recent):
            row = strong(f"▸ {recent.line}", "accent") if index == self._chosen else text(f"  {recent.line}")
            lines.append(fit(row, cells))
        return [muted("Recent"), *reversed(lines), []] if lines else []
