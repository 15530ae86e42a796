"""Styled lines, with wrapping and tables, for the app and the terminal. Never markup, so any text is safe."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gputui.plaintext import plain

SERIES_STYLES = ("s1", "s2", "s3", "s4", "s5", "s6", "s7", "s8")
_NUMBER_AT_THE_END = re.compile(r"(?<= )[-+]?\d[\d.,:/e+-]*$")


class Span(NamedTuple):
    text: str
    style: str = "text"
    """text, muted, faint, accent, good, warn, bad, or one of SERIES_STYLES."""
    bold: bool = False


Line = list[Span]


def text(value: str, style: str = "text", *, bold: bool = False) -> Line:
    """Makes one line of any text, without its control characters."""
    return [Span(plain(value).replace("\n", " "), style, bold)]


def muted(value: str) -> Line:
    return text(value, "muted")


def strong(value: str, style: str = "text") -> Line:
    return text(value, style, bold=True)


def gap(cells: int) -> Line:
    return [Span(" " * cells)] if cells > 0 else []


def unstyled(line: Line) -> str:
    return "".join(span.text for span in line)


def width(line: Line) -> int:
    return sum(_cells(span.text) for span in line)


def join(parts: Iterable[Line], cells: int = 2) -> Line:
    line: Line = []
    for part in filter(None, parts):
        line += gap(cells) + part if line else part
    return line


def fit(line: Line, cells: int) -> Line:
    """Cuts a line to a width, with an ellipsis. A number is never cut, as it would read as another."""
    if width(line) <= cells:
        return line
    if cells <= 0:
        return []
    head, tail = _split(line, cells - 1)
    if unstyled(tail)[:1].strip() and (number := _NUMBER_AT_THE_END.search(unstyled(head))):
        head = _split(head, width(head) - _cells(number[0]))[0]
    return [*head, Span("…", "muted")]


def shortened(name: str, cells: int) -> str:
    """Cuts a name in its middle, as long names of metrics differ at their ends."""
    kept = max(cells - 1, 2)
    return name if len(name) <= cells else f"{name[: kept // 3]}…{name[kept // 3 - kept :]}"


def fit_parts(parts: Sequence[Line], cells: int) -> Line:
    """As many of the leading parts as fit whole."""
    count = len(parts)
    while count > 1 and width(join(parts[:count])) > cells:
        count -= 1
    return fit(join(parts[:count]), cells)


def pad(line: Line, cells: int, *, right: bool = False) -> Line:
    spare = gap(cells - width(line))
    return spare + line if right else line + spare


def spread(left: Line, right: Line, cells: int) -> Line:
    """Puts one part at each end of a line. The left one is cut if both do not fit."""
    return fit(pad(fit(left, max(cells - width(right) - 1, 0)), cells - width(right)) + right, cells)


def flow(parts: Iterable[Line], cells: int, between: int = 2) -> list[Line]:
    """Parts side by side, on as many lines as they need."""
    lines: list[Line] = []
    for part in filter(None, parts):
        if lines and width(lines[-1]) + between + width(part) <= cells:
            lines[-1] = join([lines[-1], part], between)
        else:
            lines.append(fit(part, cells))
    return lines


def wrap(line: Line, cells: int) -> list[Line]:
    lines, cells = [], max(cells, 2)
    while width(line) > cells:
        space = re.search(r"\S\s+\S*$", unstyled(_split(line, cells + 1)[0]))
        head, line = _split(line, _cells(space.string[: space.start() + 1]) if space else cells)
        lines.append(head)
        rest = unstyled(line)
        line = _split(line, len(rest) - len(rest.lstrip(" ")))[1]
    return [*lines, line] if line or not lines else lines


def hanging(label: Line, body: Line, cells: int) -> list[Line]:
    """A body that wraps beside its label."""
    lines = wrap(body, cells - width(label))
    return [(gap(width(label)) if row else label) + line for row, line in enumerate(lines)]


def table(
    rows: Sequence[Sequence[Line]], cells: int, align: str = "", *, wrap_last: bool = True
) -> list[Line]:
    """Lays out rows. `align` has an l or an r for each column, and the last takes the room that is left."""
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *first, last in rows:
        label: Line = []
        for index, cell in enumerate(first):
            if widths[index]:
                label += pad(cell, widths[index], right=align[index : index + 1] == "r") + gap(2)
        if align[len(first) :] == "r":
            last = pad(last, widths[-1], right=True)
        if not wrap_last:
            lines.append(fit(label + last, cells))
        elif cells - width(label) >= min(20, width(last)):
            lines += hanging(label, last, cells)
        else:
            lines += [fit(label, cells), *hanging(gap(2), last, cells)]
    return lines


def meter(share: float, cells: int, style: str = "accent") -> Line:
    """A bar that is filled to a share. The filled part is also thicker, so it reads without colour."""
    filled = round(min(share, 1) * cells) if share > 0 else 0
    return [Span("━" * filled, style), Span("─" * (cells - filled), "faint")]


def _cells(value: str) -> int:
    if value.isascii():
        return len(value)
    from rich.cells import cell_len  # Late, as a command that prints only JSON never gets here.

    return cell_len(value)


def _split(line: Line, cells: int) -> tuple[Line, Line]:
    for index, span in enumerate(line):
        if _cells(span.text) > cells:
            # The longest start that fits. It takes in any marks that have no width of their own.
            count = bisect_right(range(len(span.text)), cells, key=lambda last: _cells(span.text[: last + 1]))
            head, tail = span._replace(text=span.text[:count]), span._replace(text=span.text[count:])
            return [*line[:index], head], [tail, *line[index + 1 :]]
        cells -= _cells(span.text)
    return line, []
