"""The table of runs, with its filters and orders, and the summary of a preset."""

import shlex
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gputui.analysis.compare import goals, ranking
from gputui.analysis.compare.goals import Goal
from gputui.analysis.verdict import Verdict
from gputui.config.run_config import Config
from gputui.config.secrets import masked
from gputui.config.values import format_value
from gputui.report.text import marks
from gputui.report.text.lines import Line, fit, flow, muted, strong, table, text, width, wrap
from gputui.runs.folder import RunFolder
from gputui.runs.store import UnreadableRun
from gputui.units import age, count, milliseconds, number, quantity

UNREADABLE = "unreadable"
RUN_COLUMNS = ("id", "name", "status", "steps", "step", "loss", "VRAM", "age")
_GOAL_COLUMN = RUN_COLUMNS.index("loss") + 1
_FIRST_TO_GO = ("VRAM", "steps", "age", "step", "loss")
_COLUMNS_OF_ORDERS = {"step time": "step"}
"""Where an order is not named as its column is."""
_NAME_CELLS = 14
"""Columns are left out until this much of each name shows."""
_MIN_NAME_CELLS = 8
_LONGEST_HEADING = 16
_SHORT_COMMIT = 7
ORDERS: dict[str, Callable[[Verdict], Any]] = {
    "started": lambda verdict: -verdict.created,
    "name": lambda verdict: verdict.name,
    "status": lambda verdict: verdict.status,
    "step time": lambda verdict: verdict.metrics.median_step_ms,
    "loss": lambda verdict: verdict.metrics.loss_ends[1],
    "VRAM": lambda verdict: verdict.metrics.peak_mem_gb,
}


def run_cells(verdict: Verdict) -> list[Line]:
    metrics, loss = verdict.metrics, verdict.metrics.loss_ends[1]
    return [
        muted(verdict.id),
        text(verdict.name),
        marks.status_mark(verdict.status),
        text(f"{metrics.steps:,}"),
        text(milliseconds(metrics.median_step_ms)),
        text(number(loss) if loss is None or not 1e4 <= abs(loss) < 1e9 else count(loss)),
        text(quantity(metrics.peak_mem_gb, "GB")),
        muted(age(time.time() - verdict.created)),
    ]


def runs(
    verdicts: list[Verdict], cells: int, *, heads: bool = True, by: Goal | None = None, order: str = ""
) -> list[Line]:
    """A table of runs. The names get the room that the other columns leave.

    Where that is too little, whole columns are left out, but not the one of the `order` that they are in.
    """
    rows = [run_cells(verdict) for verdict in verdicts]
    columns = {name: [muted(name), *(row[index] for row in rows)] for index, name in enumerate(RUN_COLUMNS)}
    names = list(RUN_COLUMNS)
    if goal := by or (goals.default(verdicts) if heads else None):
        columns["goal"] = [
            fit(muted(goal.name), _LONGEST_HEADING),
            *(_goal_cell(verdict, goal) for verdict in verdicts),
        ]
        names.insert(_GOAL_COLUMN, "goal")
        if goal.name == goals.LOSS:  # The loss that ranks is not that of the last batch, and takes its place.
            names.remove("loss")
        if not any(verdict.metrics.peak_mem_gb for verdict in verdicts):
            names.remove("VRAM")  # Makes room, by leaving out an empty column.
    shown = {name: columns[name] if heads else columns[name][1:] for name in names}
    wanted = min(max(map(width, shown["name"]), default=0), _NAME_CELLS)
    for name in _FIRST_TO_GO:
        if _cells_for_names(shown, cells) < wanted and name != _COLUMNS_OF_ORDERS.get(order, order):
            shown.pop(name, None)
    spare = max(_cells_for_names(shown, cells), _MIN_NAME_CELLS)
    shown["name"] = [fit(cell, spare) for cell in shown["name"]]
    return table(
        list(zip(*shown.values(), strict=True)), cells, "lll".ljust(len(shown), "r"), wrap_last=False
    )


def unreadable_runs(runs: list[UnreadableRun], query: str) -> list[UnreadableRun]:
    """Those that have each word in their id or their status."""
    wanted = query.lower().split()
    return [run for run in runs if all(word in f"{run.folder.path.name} {UNREADABLE}" for word in wanted)]


def unreadable_row(run: UnreadableRun) -> Line:
    return muted(run.folder.path.name) + text(f"  ? {UNREADABLE}  ", "bad") + text(run.brief_reason)


def _cells_for_names(columns: dict[str, list[Line]], cells: int) -> int:
    return cells - sum(
        max(map(width, column), default=0) + 2 for name, column in columns.items() if name != "name"
    )


def _goal_cell(verdict: Verdict, goal: Goal) -> Line:
    value = goals.value(verdict, goal)
    is_discounted = value is not None and ranking.disqualification_of(verdict)
    return muted(f"({goal.format_value(value)})") if is_discounted else text(goal.format_value(value))


def matches(verdict: Verdict, query: str) -> bool:
    """Whether each word is in the run's id, name, status, device or command, or starts its commit."""
    # Of a path only the last part counts: the folders above it would match too much.
    command = [word.rpartition("/")[2] for word in verdict.config.command or ()]
    parts = [verdict.id, verdict.name, verdict.config.title, verdict.status, verdict.environment.device]
    about, commit = " ".join(filter(None, [*parts, *command])).lower(), verdict.source.commit or ""
    return all(
        word in about or (len(word) >= _SHORT_COMMIT and commit.startswith(word))
        for word in query.lower().split()
    )


def best_first(verdicts: list[Verdict], goal: Goal) -> list[int]:
    return ranking.best_first(
        [ranking.ranked_group(verdict.name, [verdict], goal) for verdict in verdicts], goal
    )


def selected(
    runs: list[tuple[RunFolder, Verdict]], query: str, order: str | Goal, reverse: bool
) -> list[tuple[RunFolder, Verdict]]:
    """The runs that match all the words, sorted. Those that lack the value to sort by come last."""
    runs = [pair for pair in runs if matches(pair[1], query)]
    if isinstance(order, Goal):
        return [runs[index] for index in best_first([verdict for _, verdict in runs], order)]
    keyed = [(ORDERS[order](pair[1]), pair) for pair in runs]
    known = sorted(
        (item for item in keyed if item[0] is not None and item[0] == item[0]),
        key=lambda item: item[0],
        reverse=reverse,
    )
    return [pair for _, pair in known] + [pair for key, pair in keyed if key is None or key != key]


def pass_conditions(config: Config) -> list[str]:
    """A preset's checks, in words."""
    checks = config.checks
    rows = (
        (checks.max_loss_ratio is not None, f"loss below {format_value(checks.max_loss_ratio)}× its start"),
        (checks.max_final_loss is not None, f"loss below {format_value(checks.max_final_loss)}"),
        ((config.nproc or 1) > 1 and config.traits.has_engines, "all ranks end with the same weights"),
        ((config.nproc or 1) > 1 and not config.traits.has_engines, "an all-reduce gives exact sums"),
        (checks.max_logit_drift is not None, "the logits repeat"),
        (
            checks.min_sustained_pct is not None,
            f"{format_value(checks.min_sustained_pct)}% of the rated speed, sustained",
        ),
        (checks.max_peak_mem_gb is not None, f"VRAM below {format_value(checks.max_peak_mem_gb)} GB"),
        (
            checks.max_step_drift_pct is not None,
            f"step time steady within {format_value(checks.max_step_drift_pct)}%",
        ),
        (checks.matches_cpu, "step 1 matches the CPU"),
    )
    return [*config.traits.pass_conditions, *(condition for applies, condition in rows if applies)]


def preset_summary(
    config: Config, changed: Collection[str], hints: Mapping[str, str], cells: int
) -> list[Line]:
    """One device's variant of a preset. Changed values carry a star. With `hints`, each value has a line."""
    ranks = {"nproc": config.nproc} if config.nproc else {}
    values = {
        key: strong(f"{format_value(value)}*", "warn") if key in changed else text(format_value(value))
        for key, value in ({"steps": config.steps} | ranks | config.params).items()
    }
    checks = [text("• ", "good") + text(condition) for condition in pass_conditions(config)]
    if hints:
        rows = [[muted(key), value, muted(hints.get(key, ""))] for key, value in values.items()]
        settings = table(rows, cells, wrap_last=False)
    else:
        settings = flow((muted(f"{key} ") + value for key, value in values.items()), cells)
    return [
        *wrap(text(config.description), cells),
        *(wrap(muted("$ ") + text(shlex.join(masked(config.command))), cells) if config.command else []),
        [],
        strong("Settings", "accent"),
        *settings,
        [],
        strong("Passes when", "accent"),
        *(checks if hints else flow(checks, cells)),
    ]
