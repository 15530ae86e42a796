"""A sweep's or a fit's progress, and a fit's result."""

from gputui.analysis.compare import goals
from gputui.analysis.compare.comparison import Comparison
from gputui.analysis.compare.goals import Goal
from gputui.analysis.metrics.table import throughput_text
from gputui.analysis.verdict import Verdict
from gputui.report.text import marks
from gputui.report.text.lines import Line, hanging, join, meter, muted, strong, table, text
from gputui.report.views import status
from gputui.trials.fit import FitResult
from gputui.trials.lifecycle import SequentialTrials
from gputui.units import milliseconds, plural, quantity


def progress_parts(trials: SequentialTrials) -> list[Line]:
    done, total = len(trials.finished), trials.total
    bar = meter(done / total, 10) if total else []
    if not trials.current:
        return [bar, text(plural(done, "trial")), muted("stopped" if trials.stopped else "done")]
    where = f"trial {done + 1}" + (f"/{total}" if total else "")
    return [bar, text(where), *status.progress_parts(trials.current)]


def warning(trials: SequentialTrials) -> str | None:
    problem = trials.goal_problem
    return problem and f"{problem} The sweep goes on, and can be ranked afterwards."


def trial_cells(verdict: Verdict, by: Goal | None = None) -> list[Line]:
    if verdict.cause:
        return [text(verdict.name), marks.status_mark(verdict.status), text(verdict.headline)]
    metrics, goal = verdict.metrics, by or goals.default([verdict])
    value = goals.value(verdict, goal) if goal else None
    figures = [
        f"{goal.name} {goal.format_value(value)}" if goal and value is not None else None,
        milliseconds(metrics.median_step_ms),
        metrics.throughput and throughput_text(metrics),
        metrics.peak_mem_gb and quantity(metrics.peak_mem_gb, "GB"),
    ]
    ran = (
        strong("✓ ran", "good")
        if verdict.status in ("unchecked", "stopped")
        else marks.status_mark(verdict.status)
    )
    return [text(verdict.name), ran, join(text(figure) for figure in figures if figure)]


def finished(trials: SequentialTrials, cells: int) -> list[Line]:
    goal = trials.goal
    return table([trial_cells(verdict, goal) for verdict in trials.finished], cells, wrap_last=False)


def sweep_sentence(trials: SequentialTrials, comparison: Comparison) -> str:
    """How a sweep went, for someone who was not there."""
    died = sum(verdict.cause is not None for verdict in trials.finished)
    message = f"Sweep {trials.id} {'was stopped' if trials.stopped else 'has ended'}"
    message += f" after {plural(len(trials.finished), 'run')}" + (
        f", of which {died:,} died." if died else "."
    )
    if (ranking := comparison.ranking) and ranking.best is not None:
        best = ranking.entries[ranking.best]
        message += f" {best.label} is best, with {ranking.goal.name} {ranking.goal.format_value(best.value)}."
    return message


def fit_result(result: FitResult, cells: int) -> list[Line]:
    largest, oom = result.largest, result.smallest_oom
    rows = []
    if largest:
        limit = f"{oom:,} runs out of memory" if oom else "nothing larger ran"
        rows.append(("largest", f"{result.key}={largest}", limit))
    if result.recommended:
        why = "with headroom, confirmed by a longer run" if oom else "confirmed by a longer run"
        rows.append(("recommended", f"{result.key}={result.recommended}", why))
    if result.fastest:
        rows.append(
            ("fastest", f"{result.key}={result.fastest}", "by one short run each, so close values are ties")
        )
    lines = table([[muted(label), strong(value, "accent"), muted(why)] for label, value, why in rows], cells)
    if result.failure:
        return lines + hanging(
            strong("✗ ", "bad"), text(f"Not a memory failure, so the search ended. {result.failure}"), cells
        )
    return lines or [
        strong(f"Even {result.key}={oom} runs out of memory." if oom else "No trial finished.", "bad")
    ]
