"""The dialog for changing a preset's settings for the next run."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.suggester import SuggestFromList
from textual.widgets import Input, Label

from gputui.config.presets import Preset
from gputui.config.resolve import editable, resolve, value_of
from gputui.config.values import format_value
from gputui.errors import UsageError
from gputui.report.text.lines import Line, muted, strong, wrap
from gputui.tui.screens.dialogs import Dialog, frame
from gputui.tui.widgets.lines import Lines


class EditScreen(Dialog[dict[str, str]]):
    """A form for a preset. It answers with the values that were changed, keyed as --set takes them."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down", "app.focus_next", priority=True),
        Binding("up", "app.focus_previous", priority=True),
        Binding("ctrl+r", "reset", "reset"),
    ]

    def __init__(self, preset: Preset, changes: dict[str, str], device_kind: str) -> None:
        super().__init__()
        self._preset = preset
        self._on_cpu = device_kind == "cpu"
        self._fields = editable(preset)
        config = resolve(preset).for_device(device_kind)
        self._defaults = {key: format_value(value_of(config, key)) for key in self._fields}
        self._inputs = {
            key: Input(
                changes.get(key, self._defaults[key]),
                name=key,
                compact=True,
                suggester=SuggestFromList(field.choices) if field.choices else None,
            )
            for key, field in self._fields.items()
        }
        self._problem = ""
        self._note = Lines(self._explain, id="note")

    def compose(self) -> ComposeResult:
        with frame("Settings", "enter keep  esc cancel  ^r reset"):
            with VerticalScroll(can_focus=False):
                for key, entry in self._inputs.items():
                    yield Horizontal(Label(key, markup=False), entry, classes="field")
            yield self._note

    def on_descendant_focus(self) -> None:
        self._note.redraw()

    def on_input_changed(self) -> None:
        self._problem = ""
        self._note.redraw()

    def on_input_submitted(self) -> None:
        typed = {key: entry.value.strip() for key, entry in self._inputs.items()}
        changes = {key: value for key, value in typed.items() if value != self._defaults[key]}
        try:
            resolve(self._preset, changes, cpu_only=self._on_cpu)
        except UsageError as error:
            key, _, rest = str(error).partition("=")
            self._problem = rest.removeprefix(f"{changes[key]}: ") if key in changes else str(error)
            if key in changes:
                self._inputs[key].focus()
            self._note.redraw()
        else:
            self.answer(changes)

    def action_reset(self) -> None:
        for key, entry in self._inputs.items():
            entry.value = self._defaults[key]

    def _explain(self, cells: int) -> list[Line]:
        if self._problem:
            return wrap(strong(f"✗ {self._problem}", "bad"), cells)
        field = self._fields.get(self.focused.name or "") if self.focused else None
        return wrap(muted(field.hint), cells) if field else []
