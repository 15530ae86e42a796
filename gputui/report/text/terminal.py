"""Writing lines to a plain terminal, a pipe or a file."""

import os
from collections.abc import Iterable
from typing import TextIO

from gputui.report.text.lines import Line, Span, unstyled

DEFAULT_WIDTH = 100
_CODES = {"muted": 2, "faint": 2, "accent": 36, "good": 32, "warn": 33, "bad": 31}
_CODES |= {"s1": 36, "s2": 35, "s3": 33, "s4": 32, "s5": 34, "s6": 31, "s7": 96, "s8": 95}
_ASCII = str.maketrans(
    dict(zip("✓✗–…●○■▲▼━─│┤┬└┊×·•█▓▒░▚▞▖°▸▾◂╎»", "+x-.*o#^v=-||++:x.*#%+./~, >v<|>", strict=True))
    | dict(zip("╭╮╰╯▀▄▌▐▁▂▃▅▆▇▊▎▔←→↑↓⏎", "++++####___###||-<>^v>", strict=True))
    | {chr(0x2800 + dots): "*" if dots & (dots - 1) else "." for dots in range(1, 256)}
)


def no_color() -> bool:
    return bool(os.environ.get("NO_COLOR"))


def is_unicode(stream: TextIO | None) -> bool:
    return (getattr(stream, "encoding", None) or "").lower().startswith("utf")


def as_ascii(value: str) -> str:
    return value.translate(_ASCII).encode("ascii", "replace").decode()


def as_text(lines: Iterable[Line]) -> str:
    return "".join(unstyled(line).rstrip() + "\n" for line in lines)


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.interactive = stream.isatty() and os.environ.get("TERM") != "dumb"
        self.color = self.interactive and not no_color()

    @property
    def width(self) -> int:
        try:
            columns = os.get_terminal_size(self._stream.fileno()).columns if self.interactive else 0
        except OSError:  # The terminal has been closed.
            columns = 0
        return min(columns or DEFAULT_WIDTH, 160)

    def print(self, lines: Iterable[Line]) -> None:
        self.write("".join(self.styled(line).rstrip() + "\n" for line in lines))

    def write(self, value: str) -> None:
        self._send(value if is_unicode(self._stream) else as_ascii(value))

    def _send(self, text: str) -> None:
        """The headless view overrides it, so that a failed write ends nothing."""
        self._stream.write(text)
        self._stream.flush()

    def styled(self, line: Line) -> str:
        return "".join(map(_with_codes, line)) if self.color else unstyled(line)


def _with_codes(span: Span) -> str:
    codes = [str(code) for code in (1 if span.bold else None, _CODES.get(span.style)) if code]
    return f"\x1b[{';'.join(codes)}m{span.text}\x1b[0m" if codes else span.text
