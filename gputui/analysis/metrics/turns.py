"""The loss of a script whose optimizers take uneven turns, as in a WGAN, TD3 or SAC.

The sum of a step's turns would jump whenever a rare optimizer joins in. So only those count that take a turn
in every step. Each one's own loss is still there, as loss_1, loss_2 and so on.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.protocol.series import StepSeries

_TURNS_TO_JUDGE_BY = 20


class _Sum(NamedTuple):
    made_from: tuple[object, ...]
    series: Series


_sums: WeakKeyDictionary[RunData, dict[int, _Sum]] = WeakKeyDictionary()


def regular_loss(run: RunData, rank_number: int) -> Series:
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
    sums, made_from = _sums.setdefault(run, {}), (run.steps_before, *regular)
    if rank_number not in sums or sums[rank_number].made_from != made_from:
        sums[rank_number] = _Sum(made_from, Series())
    series = sums[rank_number].series
    steps, totals = total.between(series.span[1] if len(series) else -1, total.span[1])
    values, counts = np.zeros(len(steps)), np.zeros(len(steps))
    for name in regular:
        found, losses = turns[name].lookup(steps)
        with np.errstate(all="ignore"):
            values[found] += losses
        counts[found] += 1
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
