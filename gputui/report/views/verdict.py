"""The parts of a verdict, for the verdict screen and for text."""

from collections.abc import Iterable

from gputui.analysis.checks.learning import WEIGHTS_CHANGE
from gputui.analysis.verdict import Check, Finding, Verdict
from gputui.protocol.speedups import AUTO, LOWER_PRECISION
from gputui.report.text import marks
from gputui.report.text.lines import Line, flow, hanging, join, muted, strong, table, text, wrap
from gputui.units import in_words, number, quantity

_STACK_LINES = 14
_MAX_PASSED_IN_FULL = 3


def value_text(check: Check) -> str:
    if check.value is None:
        return ""
    if check.unit == "steps":
        return f"{check.value:,.0f}"
    if check.unit == "%":
        return f"{check.value:.1f}%"
    return f"{number(check.value, 2)}×" if check.unit == "×" else quantity(check.value, check.unit)


def limit_text(check: Check) -> str:
    if check.limit is None:
        return ""
    return f"of {check.limit:,.0f}" if check.unit == "steps" else f"(limit {float(f'{check.limit:.3g}'):g})"


def brief_checks(verdict: Verdict, cells: int) -> list[Line]:
    """The checks that did not pass in full and then, if there are many others, only their names."""
    passed = [check for check in verdict.checks if check.status == "pass"]
    if len(passed) <= _MAX_PASSED_IN_FULL:
        return check_rows(verdict.checks, cells)
    others = [check for check in verdict.checks if check.status != "pass"]
    others.sort(key=lambda check: check.status != "fail")
    return check_rows(others, cells) + flow(map(marks.check_mark, passed), cells)


def details(verdict: Verdict, cells: int) -> list[Line]:
    """What a short screen leaves out: every check in full, and the versions."""
    versions = pairs(software(verdict), cells)
    return check_rows(verdict.checks, cells) + ([[], *versions] if versions else [])


def check_rows(listed: Iterable[Check], cells: int) -> list[Line]:
    rows = []
    for check in listed:
        value = strong(value_text(check), "bad" if check.status == "fail" else "text")
        has_no_figure = check.value is None or (check.unit == "steps" and check.status == "fail")
        measured = [] if has_no_figure else join([value, text(limit_text(check))], 1)
        prefix = "skipped: " if check.status == "skip" and not check.pending else ""
        detail = text(check.detail) if check.status == "fail" else muted(prefix + check.detail)
        if check.unit == "steps" and check.status == "pass":
            rows.append([marks.check_mark(check), join([measured, muted("steps")], 1)])
        else:
            rows.append([marks.check_mark(check), join([measured, detail])])
    return table(rows, cells)


def software(verdict: Verdict) -> list[tuple[str, str]]:
    where = verdict.environment
    names = ("device", "driver", "cuda", "torch", "transformers", "python", "backend")
    return [(name, value) for name in names if (value := getattr(where, name))]


def pairs(items: list[tuple[str, str]], cells: int) -> list[Line]:
    """Labels and values side by side. One that is longer than a line wraps, so that no number is cut."""
    pieces = (piece for label, value in items for piece in wrap(muted(f"{label} ") + strong(value), cells))
    return flow(pieces, cells, 3)


def figures_within(figures: list[tuple[str, str]], cells: int, rows: int) -> list[Line]:
    """The figures as a table if that fits in the rows, or else side by side."""
    listed = table([[muted(label), strong(value)] for label, value in figures], cells)
    return listed if len(listed) <= rows else pairs(figures, cells)


def notices(verdict: Verdict, cells: int) -> list[Line]:
    return marks.warnings(further_notices(verdict), cells)


def further_notices(verdict: Verdict) -> list[str]:
    return [notice for notice in verdict.notices if notice != verdict.headline]


def scope(verdict: Verdict) -> list[str]:
    """Sentences on what the verdict covers, and on the checks that were skipped."""
    skipped = ", ".join(check.name for check in verdict.checks if check.status == "skip")
    return list(filter(None, [coverage(verdict), skipped and f"Not checked: {skipped}."]))


def coverage(verdict: Verdict) -> str | None:
    """What a PASS on a command or a log does and does not say."""
    if not verdict.passed or verdict.config.traits.has_worker:
        return None
    covers = {"exit": "its exit code", "finite": "finite losses", "learning": "no sign of a standstill"}
    passed = [check for check in verdict.checks if check.status == "pass"]
    if any(check.detail == WEIGHTS_CHANGE for check in passed):
        covers["learning"] = "weights that change"
    parts = [covers[check.name] for check in passed if check.name in covers]
    if any(check.name not in covers for check in passed):
        parts.append("the limits that were set")
    return f"PASS covers {in_words(parts)}, not how good the model is."


def advice(verdict: Verdict, cells: int) -> list[Line]:
    next_step = verdict.cause.advice if verdict.cause else None
    return hanging(muted("next  "), text(next_step), cells) if next_step else []


def finding_line(finding: Finding) -> Line:
    return strong(f"▲ {finding.kind}  ", "warn") + text(finding.what)


def findings(verdict: Verdict, cells: int) -> list[Line]:
    lines: list[Line] = []
    for finding in verdict.findings:
        if lines:
            lines.append([])
        lines += hanging(
            strong("▲ ", "warn"), strong(f"{finding.kind}  ", "warn") + strong(finding.what), cells
        )
        lines += hanging(muted("  why   "), text(finding.why), cells)
        lines += hanging(muted("  next  "), text(finding.next), cells)
        if names := (finding.remedy or {}).get("speedups"):
            lines += hanging(muted("  try   "), text(_speedups_to_try(names)), cells)
    return lines


def _speedups_to_try(names: str) -> str:
    if names == AUTO:
        return f"--speedups {AUTO}, which keeps whatever proves faster in the run."
    option = " --lower-precision" if LOWER_PRECISION.intersection(names.split(",")) else ""
    return f"--speedups {names}, or let `gputui tune{option}` choose."


def stack_rows(verdict: Verdict) -> list[str]:
    """The cause's stack, without the lines that only underline."""
    whole = verdict.cause.stack if verdict.cause else None
    return [row for row in (whole or "").splitlines() if row.strip(" ^~")]


def stack(verdict: Verdict, cells: int) -> list[Line]:
    rows = stack_rows(verdict)
    if len(rows) > _STACK_LINES:
        rows = ["… the whole stack is in the output", *rows[-_STACK_LINES:]]
    return [line for row in rows for line in wrap(muted(row[:600]), cells)]
