"""The training loss as a person reads it: the mean over the ranks, with ends that no single batch decides."""

import math
from collections.abc import Iterable

import numpy as np

from gputui.analysis.metrics import reported_loss
from gputui.data.run import RunData
from gputui.data.series import Floats, Series
from gputui.protocol.series import StepSeries

BACKPROPAGATED = "backpropagated_loss"
_MAX_AT_THE_START = 20
_MAX_AT_THE_END = 50
_WINDOWS_IN_A_RUN, _WINDOWS_IN_A_LOG = 10, 50
"""An end is the mean of a tenth of a command's losses, or of a fiftieth of a log's."""
_TURNS_TO_JUDGE_BY = 20


def curve(run: RunData) -> Series:
    """The loss that is shown."""
    own = reported_curve(run)
    return _mean_over_the_ranks(run) if own is None else own


def lead_curve(run: RunData) -> Series:
    """The same, of the first rank alone."""
    own = reported_curve(run)
    return regular_loss(run, run.lead_number) if own is None else own


def reported_curve(run: RunData) -> Series | None:
    """The loss that the script reports, if that lastingly differs from what it backpropagates."""
    seen = [regular_loss(run, run.lead_number), _mean_over_the_ranks(run)]
    return reported_loss.disagreeing_curve(run, seen[:1] if seen[0] is seen[1] else seen)


def notice(run: RunData) -> str | None:
    if reported_curve(run) is None:
        return None
    return (
        "The loss that the script reports differs from what it backpropagates. "
        f"The script's own is shown and checked, and the other is in the exports as {BACKPROPAGATED}."
    )


def _mean_over_the_ranks(run: RunData) -> Series:
    """Those that share their samples have equal losses, or none."""
    losses = {number: regular_loss(run, number) for number in sorted(run.ranks)}
    losses = {number: series for number, series in losses.items() if len(series)}
    if len(losses) < 2:
        return regular_loss(run, run.lead_number)
    ends = [series.span[1] for series in losses.values()]
    # The mean is kept, so that a live run only extends it.
    mean = run.cached("mean loss", (run.steps_before, *losses.values()), Series)
    to_step = max(ends) if run.ended else min(ends)
    steps = np.unique(np.concatenate([series.between(mean.end, to_step)[0] for series in losses.values()]))
    sums, counts = _added_up(losses.values(), steps)
    mean.extend(steps.tolist(), (sums / counts).tolist())
    return mean


def early(run: RunData) -> float | None:
    losses = curve(run)
    return _mean_of(losses.y[: min(_window(run, len(losses)), _MAX_AT_THE_START)])


def late(run: RunData, step: float | None = None) -> float | None:
    """The mean of the last losses up to a step, or of the latest."""
    losses = curve(run).values_between(-1, 2**53 if step is None else step)
    return _mean_of(losses[-_window(run, len(losses)) :])


def _window(run: RunData, count: int) -> int:
    """A preset's ends are what its check compares, and a log's lines are often means already."""
    if run.traits.has_worker:
        return 1
    own = reported_curve(run)
    is_of_lines = run.from_log or (own is not None and len(own) < run.lead.steps / 2)
    return min(max(count // (_WINDOWS_IN_A_LOG if is_of_lines else _WINDOWS_IN_A_RUN), 1), _MAX_AT_THE_END)


def _mean_of(values: Floats) -> float | None:
    if not len(values):
        return None
    with np.errstate(all="ignore"):
        return float(values.mean())


def _added_up(losses: Iterable[Series], steps: Floats) -> tuple[Floats, Floats]:
    """For each step, the sum of the losses that it has, and how many those are."""
    sums, counts = np.zeros(len(steps)), np.zeros(len(steps))
    for series in losses:
        found, values = series.lookup(steps)
        with np.errstate(all="ignore"):
            sums[found] += values
        counts[found] += 1
    return sums, counts


def decrease_pct(initial: float | None, final: float | None) -> float | None:
    if not initial or final is None or not (math.isfinite(initial) and math.isfinite(final)):
        return None
    return 100 * (initial - final) / abs(initial)


def regular_loss(run: RunData, rank_number: int) -> Series:
    """A rank's loss, of only those optimizers that take a turn in every step.

    Where they take uneven turns, as in a WGAN, TD3 or SAC, the sum would jump whenever a rare one joins in.
    Each one's own loss is still there, as loss_1, loss_2 and so on.
    """
    rank = run.ranks[rank_number]
    total = rank.series[StepSeries.LOSS]
    names = () if run.traits.has_worker else rank.facts.channels or ()
    turns = {name: column for name in names if len(column := rank.column(name))}
    most = max(map(len, turns.values()), default=0)
    if all(len(column) == most for column in turns.values()) or not len(total):
        return total
    regular = [name for name, column in turns.items() if len(column) >= most - 1]  # It may end in mid-round.
    if _only_takes_over(total, [column for name, column in turns.items() if name not in regular]):
        return total
    series = run.cached(f"regular loss of rank {rank_number}", (run.steps_before, *regular), Series)
    steps, totals = total.between(series.end, total.end)
    values, counts = _added_up([turns[name] for name in regular], steps)
    # Before the second optimizer's first turn, or while one trains alone, there is only the sum.
    takes_the_sum = (counts == 0) | ~np.isfinite(totals)
    values, kept = np.where(takes_the_sum, totals, values), takes_the_sum | (counts == len(regular))
    series.extend(steps[kept].tolist(), values[kept].tolist())
    return series


def _only_takes_over(total: Series, rare: list[Series]) -> bool:
    """Whether a rare turn's loss is in the sum of the other steps too, so that the sum does not jump.

    An optimizer that accumulates is rare, and its earlier passes count for whichever one steps next.
    """
    for column in rare:
        steps, losses = column.x[:_TURNS_TO_JUDGE_BY], column.y[:_TURNS_TO_JUDGE_BY]
        usable = total.lookup(steps)[0] & total.lookup(steps - 1)[0] & ~column.lookup(steps - 1)[0]
        if not usable.any():
            return False
        with np.errstate(all="ignore"):
            jumps = total.lookup(steps[usable])[1] - total.lookup(steps[usable] - 1)[1]
            if not np.median(abs(jumps)) < np.median(abs(jumps - losses[usable])) / 2:
                return False
    return bool(rare)
