"""The sign, word, colour and large-letter banner of each status. Colour never carries the meaning alone."""

from collections.abc import Iterable
from typing import NamedTuple

from gputui.analysis.verdict import Check, Status
from gputui.report.text.lines import Line, Span, hanging, strong, text


class StatusMark(NamedTuple):
    sign: str
    word: str
    style: str
    banner: str


STATUSES: dict[Status, StatusMark] = {
    "passed": StatusMark("✓", "PASS", "good", "PASS"),
    "unchecked": StatusMark("○", "UNCHECKED", "warn", "DONE"),
    "failed": StatusMark("✗", "FAIL", "bad", "FAIL"),
    "crashed": StatusMark("✗", "CRASHED", "bad", "FAIL"),
    "stopped": StatusMark("■", "STOPPED", "warn", "STOP"),
    "running": StatusMark("●", "running", "accent", "LIVE"),
    "interrupted": StatusMark("?", "INTERRUPTED", "warn", "LOST"),
}
_CHECKS = {"pass": ("✓", "good"), "fail": ("✗", "bad"), "skip": ("–", "muted")}
_LETTERS = {
    "A": ("▄▀▀▄", "█▄▄█", "█  █"),
    "D": ("█▀▀▄", "█  █", "█▄▄▀"),
    "E": ("█▀▀▀", "█▀▀ ", "█▄▄▄"),
    "F": ("█▀▀▀", "█▄▄ ", "█   "),
    "I": ("▀█▀", " █ ", "▄█▄"),
    "L": ("█   ", "█   ", "█▄▄▄"),
    "N": ("█▄ █", "█ ▀█", "█  █"),
    "O": ("▄▀▀▄", "█  █", "▀▄▄▀"),
    "P": ("█▀▀▄", "█▄▄▀", "█   "),
    "S": ("▄▀▀▀", " ▀▀▄", "▄▄▄▀"),
    "T": ("▀█▀", " █ ", " █ "),
    "V": ("█  █", "█  █", "▀▄▀ "),
}


def status_mark(status: Status) -> Line:
    sign, word, style, _ = STATUSES[status]
    return strong(f"{sign} {word}", style)


def check_mark(check: Check) -> Line:
    sign, style = ("…", "muted") if check.pending else _CHECKS[check.status]
    return strong(f"{sign} ", style) + text(check.name, "text" if check.status == "pass" else style)


def warnings(sentences: Iterable[str], cells: int) -> list[Line]:
    return [line for sentence in sentences for line in hanging(strong("! ", "warn"), text(sentence), cells)]


def banner(status: Status) -> list[Line]:
    rows = zip(*(_LETTERS[letter] for letter in STATUSES[status].banner), strict=True)
    return [[Span(" ".join(row), STATUSES[status].style)] for row in rows]
