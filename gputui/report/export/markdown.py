"""A run or a comparison as Markdown."""

import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from gputui.analysis.compare.comparison import Comparison
from gputui.analysis.verdict import Verdict
from gputui.plaintext import plain
from gputui.report.panels.panel import View
from gputui.report.text.lines import unstyled
from gputui.report.text.marks import STATUSES
from gputui.report.text.terminal import DEFAULT_WIDTH, as_text
from gputui.report.views import memory, source, speedups, whole_run
from gputui.report.views import verdict as parts
from gputui.report.views.comparison import columns, method, row_order
from gputui.runs.run import Run
from gputui.units import UNKNOWN


def write_run(run: Run, verdict: Verdict, file: TextIO) -> None:
    checks = [
        (check.name, check.status, parts.value_text(check), parts.limit_text(check).strip("()"), check.detail)
        for check in verdict.checks
    ]
    facts = dict(source.facts(verdict, in_full=True))
    blocks = [
        f"# {escape(verdict.name)}: {STATUSES[verdict.status].word}",
        escape(verdict.headline),
        escape(unstyled(speedups.gain(verdict))),
        escape(parts.coverage(verdict) or ""),
        escape(verdict.cause.advice or "" if verdict.cause else ""),
        _fenced(facts.pop("command", "")),
        _fenced(as_text(memory.details(verdict, DEFAULT_WIDTH, View(color=False)))),
        "\n".join(f"- {escape(notice)}" for notice in verdict.notices),
        "\n".join(
            f"- **{finding.kind}**: {escape(f'{finding.what} {finding.why} {finding.next}')}"
            for finding in verdict.findings
        ),
        _fenced(verdict.cause.stack or "" if verdict.cause else ""),
        markdown_table(("Check", "Result", "Value", "Limit", "Detail"), checks),
        markdown_table(("Figure", "Value"), [*verdict.figures, *parts.software(verdict), *facts.items()]),
        _fenced(as_text(whole_run.plots(run, verdict, DEFAULT_WIDTH, color=False))),
    ]
    file.write("\n\n".join(filter(None, blocks)) + "\n")


def comparison_text(comparison: Comparison) -> str:
    heads, cells = zip(*columns(comparison), strict=True)
    labels = [row.label for row in comparison.groups]
    body = [[label, *map(unstyled, row)] for label, row in zip(labels, zip(*cells, strict=True), strict=True)]
    differences = comparison.shown_differences
    changed = [[key, *(value or UNKNOWN for value in values)] for key, values in differences.items()]
    blocks = [
        markdown_table(["", *heads], [body[index] for index in row_order(comparison)]),
        escape(method(comparison)),
        markdown_table(["Differs", *labels], changed) if changed else "",
        "\n".join(f"- {escape(note)}" for note in comparison.all_notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def escape(value: str) -> str:
    inline = re.sub(r"[\\`*\[\]<>|#!&~$]|\b_|_\b", r"\\\g<0>", " ".join(plain(value).split()))
    return re.sub(r"^[-+]", r"\\\g<0>", inline)


def markdown_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = ["| " + " | ".join(map(escape, row)) + " |" for row in [heads, *rows]]
    return "\n".join([head, "|" + " --- |" * len(heads), *body])


def _fenced(value: str) -> str:
    value = plain(value).rstrip()
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    return f"{fence}text\n{value}\n{fence}" if value else ""
