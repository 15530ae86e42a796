"""A verdict in large letters."""

from gputui.analysis.verdict import Status
from gputui.report.text.lines import Line, Span
from gputui.report.text.marks import STATUSES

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
_WORDS: dict[Status, str] = {
    "passed": "PASS",
    "unchecked": "DONE",
    "failed": "FAIL",
    "crashed": "FAIL",
    "stopped": "STOP",
    "running": "LIVE",
    "interrupted": "LOST",
}


def banner(status: Status) -> list[Line]:
    rows = zip(*(_LETTERS[letter] for letter in _WORDS[status]), strict=True)
    return [[Span(" ".join(row), STATUSES[status][2])] for row in rows]
