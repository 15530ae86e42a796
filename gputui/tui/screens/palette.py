"""The command palette."""

from textual import on
from textual.command import CommandList, CommandPalette
from textual.widgets import Input

from gputui.tui.widgets.options import PAGE_ACTIONS, can_page


class Palette(CommandPalette):
    """Textual's palette, made safe for keys that arrive in one burst with the one that opens or closes it."""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "command_list" and parameters[0] in PAGE_ACTIONS:
            return any(can_page(commands) for commands in self.query(CommandList))
        return self.is_active

    @on(Input.Changed)
    def _ignore_typing_once_closed(self, event: Input.Changed) -> None:
        """Textual would start a search, which fails when it finds that the list is gone."""
        if not self.is_active:
            event.prevent_default()

    def on_screen_suspend(self) -> None:
        self.workers.cancel_node(self)
