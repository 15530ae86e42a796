"""A run as CSV, text or Markdown."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import TextIO

import numpy as np

from gputui.report import text
from gputui.report import verdict as parts
from gputui.report.marks import STATUSES
from gputui.report.terminal import DEFAULT_WIDTH, as_text
from gputui.runs.output import plain
from gputui.runs.run import Run
from gputui.runs.verdict import Verdict

_ROWS_AT_ONCE = 20_000


def step_table(run: Run) -> Iterator[tuple[int, dict[str, float]]]:
    """Each step of rank 0, with the values that were recorded for it."""
    series = {name: column for name, column in run.lead.series.items() if len(column)}
    steps = reduce(np.union1d, (column.x for column in series.values()), np.empty(0))
    for start in range(0, len(steps), _ROWS_AT_ONCE):
        chunk = steps[start : start + _ROWS_AT_ONCE]
        rows: dict[float, dict[str, float]] = {step: {} for step in chunk.tolist()}
        for name, column in series.items():
            x, y = column.between(chunk[0] - 0.5, chunk[-1])
            for step, value in zip(x.tolist(), y.tolist(), strict=True):
                rows[step][name] = value
        yield from ((int(step), row) for step, row in rows.items())


def write_csv(run: Run, verdict: Verdict, file: TextIO) -> None:
    """A value that was not recorded is an empty cell."""
    recorded = (name for name, column in run.lead.series.items() if len(column))
    names = list(dict.fromkeys(["loss", "step_ms", *recorded]))
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["step", *map(csv_text, names)])
    for step, row in step_table(run):
        writer.writerow(
            [step, *(repr(row[name]).removesuffix(".0") if name in row else "" for name in names)]
        )


def write_text(run: Run, verdict: Verdict, file: TextIO) -> None:
    file.write(as_text(text.report(run, verdict, DEFAULT_WIDTH, color=False)))


def write_markdown(run: Run, verdict: Verdict, file: TextIO) -> None:
    checks = [
        (check.name, check.status, parts.value_text(check), parts.limit_text(check).strip("()"), check.detail)
        for check in verdict.checks
    ]
    blocks = [
        f"# {escape(verdict.name)}: {STATUSES[verdict.status][1]}",
        escape(verdict.headline),
        "\n".join(f"- {escape(notice)}" for notice in verdict.notices),
        "\n".join(f"- **{f.kind}**: {escape(f'{f.what} {f.why} {f.next}')}" for f in verdict.findings),
        _fenced(verdict.cause.stack or "" if verdict.cause else ""),
        markdown_table(("Check", "Result", "Value", "Limit", "Detail"), checks),
        markdown_table(("Figure", "Value"), [*parts.figures(verdict), *parts.software(verdict)]),
        _fenced(as_text(text.plots(run, verdict, DEFAULT_WIDTH, color=False))),
    ]
    file.write("\n\n".join(filter(None, blocks)) + "\n")


WRITERS: dict[str, tuple[str, Callable[[Run, Verdict, TextIO], None]]] = {
    "csv": (".csv", write_csv),
    "markdown": (".md", write_markdown),
    "text": (".txt", write_text),
}


def csv_text(value: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    value = plain(value)
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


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
