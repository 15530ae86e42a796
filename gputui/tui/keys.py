"""The groups of key bindings, and the footer and the help that list a screen's keys."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from textual import events
from textual.binding import Binding
from textual.dom import DOMNode
from textual.geometry import Size
from textual.screen import Screen

from gputui.report.text.lines import Line, gap, muted, strong, table, text, width
from gputui.tui.widgets.lines import Canvas

RUN = Binding.Group("Run")
LIST = Binding.Group("List")
COMPARISON = Binding.Group("Compare")
CHARTS = Binding.Group("Charts")
CURSOR = Binding.Group("Cursor")
LOOK = Binding.Group("Look at")
GENERAL = Binding.Group("General")
"""The app's own keys, and Esc. It comes last."""
_UNGROUPED = Binding.Group("Here")

_BETWEEN_KEYS = gap(2)
_BETWEEN_GROUPS = text(" │ ", "faint")


class Action(NamedTuple):
    """What one or more keys do."""

    keys: list[str]
    """As they are shown."""
    binding: Binding
    node: DOMNode
    group: Binding.Group


class FooterPart(NamedTuple):
    line: Line
    key: str | None = None
    """The key that a click on it presses."""


def grouped(group: Binding.Group, *bindings: Binding) -> list[Binding]:
    return [replace(binding, group=group) for binding in bindings]


def actions_of(screen: Screen[Any]) -> list[Action]:
    """The actions that apply now: those of the focused widget, then the screen's, then the app's."""
    actions: dict[tuple[DOMNode, str, str], Action] = {}
    for node, binding, enabled, _ in screen.active_bindings.values():
        if enabled and not binding.system:
            group = binding.group or (GENERAL if node is screen.app else _UNGROUPED)
            same = node, binding.action, binding.tooltip
            action = actions.setdefault(same, Action([], binding, node, group))
            if (key := screen.app.get_key_display(binding)) not in action.keys:
                action.keys.append(key)
    return list(actions.values())


def explained_actions(screen: Screen[Any]) -> list[Action]:
    """The actions for the help and the palette. Ours are those that have a tooltip."""
    return [
        action
        for action in actions_of(screen)
        if action.binding.tooltip and action.node in (screen, screen.app)
    ]


def help_lines(actions: Sequence[Action], cells: int, *, spaced: bool) -> list[Line]:
    """A row for each action, with the name of each group beside its first."""
    rows: list[list[Line]] = []
    for group in _in_groups(actions):
        if rows and spaced:
            rows.append([[], [], []])
        for action in group:
            heading = muted(action.group.description) if action is group[0] else []
            rows.append([heading, strong(" ".join(action.keys), "accent"), text(action.binding.tooltip)])
    return table(rows, cells, "lr")


def footer_parts(actions: Sequence[Action], cells: int) -> list[FooterPart]:
    """As many keys as fit whole. A screen's later keys give way first, and the app's last."""
    shown = [action for action in actions if action.binding.show]
    while shown and _width(_footer(shown, cells)) > cells:
        own = [action for action in shown if action.node is not action.node.app]
        shown.remove((own or shown)[-1])
    return _footer(shown, cells)


def _footer(actions: Sequence[Action], cells: int) -> list[FooterPart]:
    """The screen's groups on the left, and the general keys on the right."""
    left: list[FooterPart] = []
    right: list[FooterPart] = []
    for group in _in_groups(actions):
        side = right if group[0].group == GENERAL else left
        for action in group:
            if side:
                side.append(FooterPart(_BETWEEN_GROUPS if action is group[0] else _BETWEEN_KEYS))
            label = strong(action.keys[0], "accent") + muted(f" {action.binding.description}")
            side.append(FooterPart(label, action.binding.key))
    least = width(_BETWEEN_GROUPS) if left and right else 0
    return [*left, FooterPart(gap(max(cells - _width([*left, *right]), least))), *right]


def _in_groups(actions: Sequence[Action]) -> list[list[Action]]:
    """The groups in the order of their first keys."""
    groups = [action.group for action in actions]
    ordered = sorted(actions, key=lambda action: (action.group == GENERAL, groups.index(action.group)))
    return [list(members) for _, members in groupby(ordered, lambda action: action.group)]


def _width(parts: Iterable[FooterPart]) -> int:
    return sum(width(part.line) for part in parts)


class KeyFooter(Canvas):
    """Shows the keys that apply, in groups. Textual's own footer would cut off those that do not fit."""

    DEFAULT_CSS = "KeyFooter { dock: bottom; }"

    def __init__(self) -> None:
        super().__init__(classes="bar")
        self._parts: list[FooterPart] = []

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.redraw())

    def on_unmount(self) -> None:
        self.screen.bindings_updated_signal.unsubscribe(self)

    def on_click(self, event: events.Click) -> None:
        column = event.x - self.gutter.left
        for part in self._parts:
            if part.key and 0 <= column < width(part.line):
                self.app.simulate_key(part.key)
            column -= width(part.line)

    def draw(self, size: Size) -> list[Line]:
        self._parts = footer_parts(actions_of(self.screen), size.width)
        return [[span for part in self._parts for span in part.line]]
