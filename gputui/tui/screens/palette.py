"""The command palette."""

from textual import on
from textual.command import CommandList, CommandPalette
from textual.message import Message
from textual.widgets import Input, OptionList

from gputui.tui.widgets.options import PAGE_ACTIONS, can_page


class Palette(CommandPalette):
    """Textual's palette, made safe for keys that arrive in one burst with the one that opens or closes it."""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "command_list" and parameters[0] in PAGE_ACTIONS:
            return any(can_page(commands) for commands in self.query(CommandList))
        return self.is_active

    @on(Input.Changed)
    @on(Input.Submitted)
    @on(OptionList.OptionSelected)
    def _ignore_once_closed(self, message: Message) -> None:
        """Textual would search a list that is gone, or run the command again and close the screen below."""
        if not self.is_active:
            message.prevent_default().stop()

    def on_screen_suspend(self) -> None:
        self.workers.cancel_node(self)
