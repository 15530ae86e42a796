"""Widgets that show the lines of gputui.report."""

from collections.abc import Callable

from rich.segment import Segment
from textual.geometry import Size
from textual.strip import Strip
from textual.widget import Widget

from gputui.report.text.lines import Line
from gputui.tui import theme


def strip(line: Line, widget: Widget) -> Strip:
    base, dark = widget.rich_style, widget.app.current_theme.dark
    segments = [Segment(span.text, base + theme.rich_style(span.style, span.bold, dark)) for span in line]
    return Strip(segments).adjust_cell_length(widget.size.width, base)


class Canvas(Widget):
    """A widget of lines. It draws once for each size and each change, and only while it can be seen."""

    def __init__(self, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes)
        self._drawn: tuple[Size, list[Line]] | None = None

    def draw(self, size: Size) -> list[Line]:
        raise NotImplementedError

    @property
    def lines(self) -> list[Line]:
        if self._drawn is None or self._drawn[0] != self.size:
            self._drawn = self.size, self.draw(self.size)
        return self._drawn[1]

    def redraw(self) -> None:
        """Repaints only if the picture has changed, as painting costs more than drawing."""
        before = self._drawn
        self._drawn = None
        if self.display and self.size.area and (before is None or self.lines != before[1]):
            self.refresh(layout=before is None or len(self.lines) != len(before[1]))

    def render_line(self, y: int) -> Strip:
        lines = self.lines
        return strip(lines[y] if y < len(lines) else [], self)


class Lines(Canvas):
    """Text that is laid out for a width. With `height: auto` it is as tall as it needs."""

    def __init__(
        self,
        source: Callable[[int], list[Line]],
        title: str = "",
        id: str | None = None,
        classes: str | None = None,
    ) -> None:
        super().__init__(id, classes)
        self._source = source
        self.border_title = title

    def draw(self, size: Size) -> list[Line]:
        return self._source(size.width)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._source(width))

    def redraw(self) -> None:
        if not self.size.area:
            self.refresh(layout=True)
        super().redraw()
