"""The screen that lists all runs, to sort, filter, compare, rename or delete them."""

import time
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input

from gputui.analysis.compare.goals import Goal
from gputui.analysis.verdict import Verdict
from gputui.report.text.lines import Line, fit, join, muted, strong, text
from gputui.report.views import listings
from gputui.runs import store
from gputui.runs.folder import RunFolder
from gputui.runs.run_list import RunList
from gputui.tui.keys import GENERAL, LIST, RUN, KeyFooter, grouped
from gputui.tui.screens.dialogs import Dialog, frame
from gputui.tui.screens.filtered import FILTER, FilteredScreen
from gputui.tui.screens.metric_dialogs import NO_GOAL, RANK, GoalDialog
from gputui.tui.widgets.lines import Lines
from gputui.units import plural

_AGES_CHANGE_S = 60


class RunsScreen(FilteredScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        *grouped(
            RUN,
            Binding("enter", "open", "open", tooltip="Open the run"),
            Binding("space", "mark", "mark", tooltip="Mark the run, or unmark it"),
            Binding("c", "compare", "compare", tooltip="Compare the marked runs"),
        ),
        *grouped(
            LIST,
            FILTER,
            Binding("s", "sort", "sort", tooltip="Sort by the next column"),
            Binding("S", "reverse", show=False, tooltip="Reverse the order"),
            RANK,
        ),
        # After the list's keys, as these are the first to leave a narrow footer.
        *grouped(
            RUN,
            Binding("d,delete", "delete", "delete", tooltip="Delete the marked runs, or this one"),
            Binding("n", "rename", "rename", tooltip="Rename the run"),
            Binding("r", "again", "again", tooltip="Run it again with the same settings"),
        ),
        Binding("escape", "back", "back", tooltip="Drop the filter, then go back", group=GENERAL),
    ]

    def __init__(self, run_list: RunList) -> None:
        super().__init__()
        self._run_list = run_list
        self._shown: list[tuple[RunFolder, Verdict]] = []
        self._unreadable: list[store.UnreadableRun] = []
        """Their rows follow the others'."""
        self._marked: dict[Path, RunFolder] = {}
        self._drawn_at = 0.0
        self._order, self._reverse = "started", False
        self._goal: Goal | None = None

    def compose(self) -> ComposeResult:
        yield Lines(self._title, classes="bar")
        yield self.rows
        yield self.filter
        yield KeyFooter()

    def on_mount(self) -> None:
        self._poll()
        self.set_interval(2, self._look_for_changes)

    def redraw(self) -> None:
        chosen = self._chosen
        self._drawn_at = time.monotonic()
        order = self._goal or self._order
        self._shown = listings.selected(self._run_list.runs, self.filter.value, order, self._reverse)
        self._unreadable = listings.unreadable_runs(self._run_list.unreadable, self.filter.value)
        paths = [folder.path for folder, _ in self._shown]
        if chosen and chosen.path in paths:
            self.rows.cursor = paths.index(chosen.path)
        super().redraw()

    def action_open(self) -> None:
        if self._chosen:
            self.gputui.open_run(self._chosen)
        elif run := self._chosen_unreadable:
            self.gputui.show_error(run.reason)

    def action_mark(self) -> None:
        if folder := self._chosen:
            if not self._marked.pop(folder.path, None):
                self._marked[folder.path] = folder
            self.rows.action_move(1)
            self.redraw()

    def action_compare(self) -> None:
        self.gputui.compare(list(self._marked.values()), by=self._goal)

    def action_sort(self) -> None:
        orders = list(listings.ORDERS)
        self._order = orders[(orders.index(self._order) + 1) % len(orders)]
        self._goal = None
        self.redraw()

    def action_reverse(self) -> None:
        if self._goal:
            self._goal = self._goal._replace(highest=not self._goal.highest)
        else:
            self._reverse = not self._reverse
        self.redraw()

    def action_rank(self) -> None:
        self._run_list.add_logged()
        self.redraw()
        self.gputui.open_dialog(GoalDialog([verdict for _, verdict in self._shown], self._goal), self._rank)

    def action_rename(self) -> None:
        if folder := self._chosen:
            self.gputui.open_dialog(RenameDialog(folder.meta.name), partial(self._rename, folder))

    def action_again(self) -> None:
        if folder := self._chosen:
            self.gputui.run_again(folder.meta, always_ask=True)

    def action_delete(self) -> None:
        folders = list(self._marked.values()) or [folder for folder in [self._chosen] if folder]
        if not folders and (run := self._chosen_unreadable):
            folders, what = [run.folder], run.folder.path.name
        elif len(folders) == 1:
            what = f"{folders[0].meta.name} ({folders[0].meta.id})"
        else:
            what = plural(len(folders), "run")
        if folders:
            self.gputui.ask(f"Delete {what}?", {"y": "delete, for good"}, lambda _: self._delete(folders))

    @property
    def _chosen(self) -> RunFolder | None:
        return self._shown[self.rows.cursor][0] if self.rows.cursor < len(self._shown) else None

    @property
    def _chosen_unreadable(self) -> store.UnreadableRun | None:
        index = self.rows.cursor - len(self._shown)
        return self._unreadable[index] if 0 <= index < len(self._unreadable) else None

    def _poll(self) -> None:
        self._run_list.refresh()
        self.redraw()

    def _look_for_changes(self) -> None:
        if self.is_active and (
            self._run_list.refresh() or time.monotonic() - self._drawn_at > _AGES_CHANGE_S
        ):
            self.redraw()

    def _rank(self, goal: Goal) -> None:
        self._goal = None if goal == NO_GOAL else goal
        self.redraw()
        self.rows.action_move(-len(self._shown))

    def _rename(self, folder: RunFolder, name: str) -> None:
        with self.gputui.showing_errors():
            if name:
                store.rename(folder, name)
                self._run_list.forget(folder)
        self._poll()

    def _delete(self, folders: list[RunFolder]) -> None:
        for folder in folders:
            with self.gputui.showing_errors():
                if left := store.remove(folder):
                    self.notify(store.about_what_is_left(folder, left), markup=False)
                self._marked.pop(folder.path, None)
        self._poll()

    def _title(self, cells: int) -> list[Line]:
        total, shown = len(self._run_list.runs), len(self._shown)
        counted = plural(total, "run") if shown == total else f"{shown:,} of {plural(total, 'run')}"
        order = muted(f"by {self._order}, reversed" if self._reverse else f"by {self._order}")
        if self._goal:
            order = muted(f"by {self._goal.name}, {self._goal.direction} first")
        marked = text(f"{len(self._marked)} marked", "warn") if self._marked else []
        unreadable = text(f"{len(self._unreadable)} unreadable", "bad") if self._unreadable else []
        return [join([strong("Runs", "accent"), text(counted), unreadable, order, marked])]

    def lines(self, cells: int) -> list[Line]:
        verdicts, order = [verdict for _, verdict in self._shown], "" if self._goal else self._order
        heads, *rows = listings.runs(verdicts, cells - 2, by=self._goal, order=order)
        marks = [strong("● " if folder.path in self._marked else "  ", "warn") for folder, _ in self._shown]
        others = [fit(text("  ") + listings.unreadable_row(run), cells) for run in self._unreadable]
        return [text("  ") + heads, *(mark + row for mark, row in zip(marks, rows, strict=True)), *others]


class RenameDialog(Dialog[str]):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._entry = Input(name, compact=True)

    def compose(self) -> ComposeResult:
        yield frame("Name", "enter keep  esc cancel", self._entry)

    def on_input_submitted(self) -> None:
        self.answer(self._entry.value.strip())
