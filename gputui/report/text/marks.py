"""The sign, word, colour and large-letter banner of each status. Colour never carries the meaning alone."""

from collections.abc import Iterable

from gputui.analysis.verdict import Check, Status
from gputui.report.text.lines import Line, Span, hanging, strong, text

STATUSES: dict[Status, tuple[str, str, str]] = {
    "passed": ("✓", "PASS", "good"),
    "unchecked": ("○", "UNCHECKED", "warn"),
    "failed": ("✗", "FAIL", "bad"),
    "crashed": ("✗", "CRASHED", "bad"),
    "stopped": ("■", "STOPPED", "warn"),
    "running": ("●", "running", "accent"),
    "interrupted": ("?", "INTERRUPTED", "warn"),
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
_BANNER_WORDS: dict[Status, str] = {
    "passed": "PASS",
    "unchecked": "DONE",
    "failed": "FAIL",
    "crashed": "FAIL",
    "stopped": "STOP",
    "running": "LIVE",
    "interrupted": "LOST",
}


def status_mark(status: Status) -> Line:
    sign, word, style = STATUSES[status]
    return strong(f"{sign} {word}", style)


def check_mark(check: Check) -> Line:
    sign, style = ("…", "muted") if check.pending else _CHECKS[check.status]
    return strong(f"{sign} ", style) + text(check.name, "text" if check.status == "pass" else style)


def warnings(sentences: Iterable[str], cells: int) -> list[Line]:
    return [line for sentence in sentences for line in hanging(strong("! ", "warn"), text(sentence), cells)]


def banner(status: Status) -> list[Line]:
    rows = zip(*(_LETTERS[letter] for letter in _BANNER_WORDS[status]), strict=True)
    return [[Span(" ".join(row), STATUSES[status][2])] for row in rows]
