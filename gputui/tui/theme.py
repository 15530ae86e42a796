"""The dark and the light theme, and the colour of each text style in them."""

from contextlib import suppress
from functools import cache

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.app import App
from textual.color import Color
from textual.filter import LineFilter
from textual.theme import Theme

from gputui.config import paths
from gputui.report.text.lines import SERIES_STYLES, Line
from gputui.report.text.terminal import as_ascii

_DARK = {
    "text": "#dde3ee",
    "muted": "#8b96ab",
    "faint": "#3b4559",
    "accent": "#5fd0f5",
    "good": "#63dd9b",
    "warn": "#f2c261",
    "bad": "#ff7585",
}
_DARK_SERIES = ("#5fd0f5", "#c99bff", "#ffab66", "#63dd9b", "#7c9cff", "#ff85b8", "#d9e070", "#6fe3d5")
_DARK.update(zip(SERIES_STYLES, _DARK_SERIES, strict=True))
_LIGHT = {
    "text": "#1d2433",
    "muted": "#5b6579",
    "faint": "#b7bfcf",
    "accent": "#0b6fa8",
    "good": "#0f7d45",
    "warn": "#996200",
    "bad": "#c62842",
}
_LIGHT_SERIES = ("#0b6fa8", "#8440cf", "#c75a00", "#0f7d45", "#3554d1", "#c22a78", "#737a00", "#00807a")
_LIGHT.update(zip(SERIES_STYLES, _LIGHT_SERIES, strict=True))


def _theme(name: str, colors: dict[str, str], background: str, surface: str, panel: str) -> Theme:
    return Theme(
        name=name,
        dark=colors is _DARK,
        primary=colors["accent"],
        secondary=colors["s5"],
        accent=colors["accent"],
        success=colors["good"],
        warning=colors["warn"],
        error=colors["bad"],
        foreground=colors["text"],
        background=background,
        surface=surface,
        panel=panel,
        variables={
            "border-blurred": colors["faint"],
            "block-cursor-background": panel,
            "block-cursor-foreground": colors["accent"],
            "block-cursor-blurred-background": surface,
            "scrollbar": colors["faint"],
            "scrollbar-background": background,
        },
    )


DARK = _theme("gputui-dark", _DARK, "#0f131b", "#181e2a", "#26334a")
LIGHT = _theme("gputui-light", _LIGHT, "#fbfcfe", "#edf0f6", "#d6e4f3")


@cache
def rich_style(style: str, bold: bool, dark: bool) -> Style:
    color = Color.parse((_DARK if dark else _LIGHT)[style])
    return Style(color=color.rich_color, bold=bold or None)


def rich_text(line: Line, app: App[None]) -> Text:
    dark = app.current_theme.dark
    return Text.assemble(
        *((span.text, rich_style(span.style, span.bold, dark)) for span in line), no_wrap=True
    )


class AsciiOnly(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [segment._replace(text=as_ascii(segment.text)) for segment in segments]


def remembered() -> str:
    with suppress(OSError, ValueError):
        return (paths.home() / "theme").read_text().strip()
    return DARK.name


def remember(name: str) -> None:
    with suppress(OSError):
        paths.home().mkdir(parents=True, exist_ok=True)
        (paths.home() / "theme").write_text(name)
