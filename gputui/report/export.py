"""A run as CSV, text or Markdown."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TextIO

import numpy as np

from gputui.report import text
from gputui.report import verdict as parts
from gputui.report.marks import STATUSES
from gputui.report.terminal import DEFAULT_WIDTH, as_text
from gputui.runs.output import plain
from gputui.runs.run import Run
from gputui.runs.verdict import Verdict

_CSV_ROWS_AT_ONCE = 20_000


def write_csv(run: Run, verdict: Verdict, file: TextIO) -> None:
    """A row for each step of rank 0. A value that was not recorded is an empty cell."""
    series = run.lead.series
    names = list(
        dict.fromkeys(["loss", "step_ms", *(name for name, column in series.items() if len(column))])
    )
    steps = np.unique(np.concatenate([series[name].x for name in names]))
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["step", *map(csv_text, names)])
    for start in range(0, len(steps), _CSV_ROWS_AT_ONCE):
        chunk = steps[start : start + _CSV_ROWS_AT_ONCE]
        columns = []
        for name in names:
            x, y = series[name].between(chunk[0] - 0.5, chunk[-1])
            column = np.full(len(chunk), "", object)
            column[np.searchsorted(chunk, x)] = [repr(value).removesuffix(".0") for value in y.tolist()]
            columns.append(column)
        writer.writerows(zip(chunk.astype(np.int64).tolist(), *columns, strict=True))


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
