"""The sign, word and colour of each status. Colour never carries the meaning alone."""

from collections.abc import Iterable

from gputui.analysis.verdict import Check, Status
from gputui.report.text.lines import Line, hanging, strong, text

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


def status_mark(status: Status) -> Line:
    sign, word, ink = STATUSES[status]
    return strong(f"{sign} {word}", ink)


def check_mark(check: Check) -> Line:
    sign, ink = ("…", "muted") if check.pending else _CHECKS[check.status]
    return strong(f"{sign} ", ink) + text(check.name, "text" if check.status == "pass" else ink)


def warnings(sentences: Iterable[str], cells: int) -> list[Line]:
    return [line for words in sentences for line in hanging(strong("! ", "warn"), text(words), cells)]
