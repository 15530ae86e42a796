"""The base class of the full screens."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, cast

from textual.screen import Screen

from gputui.tui.widgets.lines import Canvas

if TYPE_CHECKING:
    from gputui.tui.app import GpuTui


STYLES = Path(__file__).with_name("screens.tcss")


class BaseScreen(Screen[str | None]):
    CSS_PATH: ClassVar[Path | None] = STYLES
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012

    @property
    def gputui(self) -> "GpuTui":
        return cast("GpuTui", self.app)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())

    def intercept_quit(self) -> bool:
        """A screen with work under way asks about that, and returns True."""
        return False

    def action_leave(self, answer: str | None = None) -> None:
        if self.is_active:
            self.dismiss(answer)

    def redraw(self) -> None:
        for canvas in self.query(Canvas):
            canvas.redraw()
