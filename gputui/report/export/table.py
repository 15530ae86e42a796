"""A run as a table with a row for each step, and as CSV."""

import csv
from collections.abc import Iterator
from functools import reduce
from typing import TextIO

import numpy as np

from gputui.analysis.metrics import logged, loss
from gputui.analysis.verdict import Verdict
from gputui.data.series import Series
from gputui.plaintext import plain
from gputui.protocol.series import StepSeries
from gputui.protocol.spreadsheets import not_a_formula
from gputui.runs.run import Run

_ROWS_AT_ONCE = 20_000


def step_table(run: Run) -> Iterator[tuple[int, dict[str, float]]]:
    """Each step of rank 0, with the values that were recorded for it."""
    columns = _recorded(run)
    steps = reduce(np.union1d, (column.x for column in columns.values()), np.empty(0))
    for start in range(0, len(steps), _ROWS_AT_ONCE):
        chunk = steps[start : start + _ROWS_AT_ONCE]
        rows: dict[float, dict[str, float]] = {step: {} for step in chunk.tolist()}
        for name, column in columns.items():
            x, y = column.between(chunk[0] - 0.5, chunk[-1])
            for step, value in zip(x.tolist(), y.tolist(), strict=True):
                rows[step][name] = value
        yield from ((int(step), row) for step, row in rows.items())


def write_csv(run: Run, verdict: Verdict, file: TextIO) -> None:
    """Writes the table. A value that was not recorded is an empty cell."""
    names = list(dict.fromkeys([StepSeries.LOSS, StepSeries.STEP_MS, *_recorded(run)]))
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["step", *(not_a_formula(plain(name)) for name in names)])
    for step, row in step_table(run):
        writer.writerow(
            [step, *(repr(row[name]).removesuffix(".0") if name in row else "" for name in names)]
        )


def _recorded(run: Run) -> dict[str, Series]:
    """The lead's columns, and then each of the job's own metrics that is not among them."""
    columns = {name: column for name, column in run.lead.columns.items() if len(column)}
    if StepSeries.LOSS in columns and (shown := loss.lead_curve(run)) is not columns[StepSeries.LOSS]:
        columns |= {StepSeries.LOSS: _by_step(shown), loss.BACKPROPAGATED: columns[StepSeries.LOSS]}
    for name, curve in logged.curves(run).items():
        if name not in columns and not any(curve is column for column in columns.values()):
            columns[name] = _by_step(curve)
    return columns


def _by_step(curve: Series) -> Series:
    """One value for each step: of several, the last, unless one is not finite."""
    return Series.of(np.floor(curve.x), curve.y)
