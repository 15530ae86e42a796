"""Whether losses stay within a script's own noise from run to run.

Losses cannot be matched step by step, as a speed-up may draw other dropout masks. So each run is cut into
a few stretches, and the mean of each is held to the spread that the baseline's runs have there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gputui.data.series import Floats, Indices
from gputui.units import number

_STRETCHES = 6
_SHORTEST_STRETCH = 8
_CONFIDENCE = 0.995
_ALLOWANCE = 0.02
"""A share of the loss by which it may differ beyond the noise. bf16 has under three digits."""
_SCREENING_ALLOWANCE = 0.3
_STRAY_FACTOR = 1.5
"""A single run among several may be so much further off. Some changes break only some runs."""
_RUNAWAY_FACTOR = 2
"""A loss that strays to so many times the baseline's highest has broken."""


class Disagreement(NamedTuple):
    message: str
    may_be_chance: bool
    """Whether more runs of the baseline might show that it strays as far by itself."""


def steps_in_common(baselines: Sequence[Floats], others: Sequence[Floats]) -> int:
    """The steps that all the others have made, and at least two of the baselines."""
    lengths = sorted(map(len, baselines), reverse=True)
    return min([*lengths[1:2], *map(len, others)]) if len(lengths) > 1 else 0


def disagreement(
    baselines: Sequence[Floats], others: Sequence[Floats], *, screening: bool
) -> Disagreement | None:
    """Says where the other runs leave the baseline's noise, or gives None if they never do.

    All are finite. With `screening` it only looks for plain harm, as suits a single run.
    """
    steps = steps_in_common(baselines, others)
    if not steps:
        return None
    ours = np.array([losses[:steps] for losses in baselines if len(losses) >= steps])
    theirs = np.array([losses[:steps] for losses in others])
    stretches = np.array_split(np.arange(steps), max(min(_STRETCHES, steps // _SHORTEST_STRETCH), 1))
    our_means, their_means = (
        np.stack([runs[:, stretch].mean(axis=1) for stretch in stretches], axis=1) for runs in (ours, theirs)
    )
    level = np.array([np.abs(ours[:, stretch]).mean() for stretch in stretches]) + 1e-30
    is_positive = bool((our_means > 0).all() and (their_means > 0).all())
    # As shares of the loss: by logarithms where it is positive, since it may fall by orders of magnitude.
    our_shares, their_shares = (
        np.log(means) if is_positive else means / level for means in (our_means, their_means)
    )
    noise = _noise(our_shares, ours, stretches, level) * _quantile(len(ours))
    allowance = _SCREENING_ALLOWANCE if screening else _ALLOWANCE
    gaps = their_shares - our_shares.mean(axis=0)
    together = np.abs(gaps.mean(axis=0)) > noise * np.sqrt(1 / len(ours) + 1 / len(theirs)) + allowance
    alone = np.abs(gaps) > _STRAY_FACTOR * (noise * np.sqrt(1 / len(ours) + 1) + allowance)
    alone &= np.abs(gaps) > _STRAY_FACTOR * _widest_strays(our_shares)
    # One run may be early by luck, as at the end of a plateau. Several runs together may not.
    is_early = (gaps < 0) & (their_means >= _lowest_to_come(baselines, stretches))
    alone &= ~is_early
    if len(theirs) == 1:
        together &= ~is_early[0]
    runs_away = alone & (their_means > _RUNAWAY_FACTOR * level.max())
    apart = np.flatnonzero(together | alone.any(axis=0))
    if not len(apart):
        return None
    index = apart[0]
    found = their_means[np.abs(gaps[:, index]).argmax(), index]
    where = f"over steps {stretches[index][0] + 1:,} to {stretches[index][-1] + 1:,}"
    message = f"{where} the loss is {number(found)}, against {number(our_means[:, index].mean())}"
    return Disagreement(message, may_be_chance=not runs_away.any())


def _noise(shares: Floats, losses: Floats, stretches: list[Indices], level: Floats) -> Floats:
    """The standard deviation of each stretch's mean. A few runs may agree by chance, so it has two floors."""
    own = shares.var(axis=0, ddof=1)
    nearby = np.array([near.mean() for near in _with_neighbours(own)])
    by_step = losses.var(axis=0, ddof=1)
    from_steps = np.array([by_step[stretch].mean() / len(stretch) for stretch in stretches]) / level**2
    noise: Floats = np.sqrt(np.maximum.reduce([own, nearby, from_steps]))
    return noise


def _widest_strays(shares: Floats) -> Floats:
    """How far a baseline has strayed in or beside each stretch. A rare jump adds little to the noise."""
    own = np.abs(shares - shares.mean(axis=0)).max(axis=0)
    return np.array([near.max() for near in _with_neighbours(own)])


def _lowest_to_come(baselines: Sequence[Floats], stretches: list[Indices]) -> Floats:
    """For each stretch, the lowest mean that a baseline has over as many steps, there or later."""
    lowest = []
    for stretch in stretches:
        rests = [losses[stretch[0] :] for losses in baselines if len(losses) > stretch[-1]]
        lowest.append(min(sliding_window_view(rest, len(stretch)).mean(axis=1).min() for rest in rests))
    return np.array(lowest)


def _with_neighbours(values: Floats) -> list[Floats]:
    return [values[max(index - 1, 0) : index + 2] for index in range(len(values))]


def _quantile(runs: int) -> float:
    from scipy.special import stdtrit

    # The floors are worth about as much as knowing the spread from twice the runs.
    return float(stdtrit(2 * (runs - 1), _CONFIDENCE))
