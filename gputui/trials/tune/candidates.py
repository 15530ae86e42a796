"""What `tune` tries on top of the speed-ups of `auto`, and whether a trial has shown that it gains."""

import math
from typing import NamedTuple

from gputui.analysis.tuning.limit import limit_of
from gputui.analysis.tuning.measurement import Measurement, SpeedUpSet, gain_of
from gputui.protocol.kernels import KernelKind
from gputui.protocol.speedups import LOWER_PRECISION, SpeedUp
from gputui.units import percent

SMALLEST_GAIN = 1.03
_LEAST_SAVING = 0.07
"""The share of a step that a candidate must be able to save."""
_STARVED, _WAITS_FOR_DATA = 0.15, 0.3
_BETWEEN_PROCESSES = 1.1
_LESS_GPU_TIME, _GAIN_BEYOND_CHANCE = 1.05, 2.0


class Candidate(NamedTuple):
    names: SpeedUpSet
    purpose: str
    savings: dict[KernelKind, float]
    """The share of each kind of kernel's time that it may save. With none, it needs no profile."""
    acts_on: str = ""


CANDIDATES = (
    Candidate(LOWER_PRECISION, "trying lower precision", {}),
    Candidate(
        frozenset({SpeedUp.COMPILE}),
        "compiling",
        {KernelKind.ELEMENTWISE: 0.6, KernelKind.NORMALIZATION: 0.4, KernelKind.COPIES: 0.3},
        "the small kernels that it would fuse",
    ),
    Candidate(
        frozenset({SpeedUp.CUDNN_BENCHMARK}),
        "timing cuDNN's convolutions",
        {KernelKind.CONVOLUTIONS: 0.2},
        "convolutions",
    ),
)
"""In the order in which they are tried, each on top of what has been kept so far."""


def why_it_cannot_gain(candidate: Candidate, best: Measurement) -> str | None:
    """By the profile of the fastest trial so far. Where none can be taken, it may."""
    if not best.is_settled:  # Its times are those of several sets.
        return "the script ends too soon to be profiled" if candidate.savings else None
    limit = limit_of(best)
    data_ms = limit.data_ms if limit else best.data_ms
    if data_ms > (_WAITS_FOR_DATA if candidate.savings else 3 * _WAITS_FOR_DATA) * best.usual_ms:
        return (
            f"it waits for data {percent(100 * data_ms / best.usual_ms)} of the time, whatever the model does"
        )
    if not (limit and best.profile and candidate.savings):
        return None
    kinds_ms = {kind: best.profile.kinds_ms.get(kind, 0) for kind in candidate.savings}
    saving_ms = sum(candidate.savings[kind] * ms for kind, ms in kinds_ms.items())
    # With no graphs to take the launches away, fewer kernels also save the host's time.
    if SpeedUp.COMPILE in candidate.names and limit.gpu_ms and SpeedUp.REPLAY not in best.changes:
        saving_ms *= 1 + limit.host_ms / limit.gpu_ms
    if saving_ms < _LEAST_SAVING * best.step_ms:
        share = percent(100 * sum(kinds_ms.values()) / best.step_ms)
        return f"{candidate.acts_on} take only {share} of a step"
    if SpeedUp.COMPILE in candidate.names and _saved_by_padded_graphs_ms(best) > saving_ms:
        return "replay saves more, and cannot pad the batches of a compiled model that has dropout"
    return None


def _saved_by_padded_graphs_ms(best: Measurement) -> float:
    """Of those that compiling would cost. Where `replay` has not been weighed, it is taken to save most."""
    if SpeedUp.REPLAY not in best.changes or not best.choice.pads_with_dropout:
        return 0
    return (best.choice.gains.get(SpeedUp.REPLAY, math.inf) - 1) * best.usual_ms


def why_data_hides_a_gain(trial: Measurement) -> str | None:
    if trial.data_ms < _STARVED * trial.usual_ms:
        return None
    return f"with it, a step waits for data {percent(100 * trial.data_ms / trial.usual_ms)} of the time"


def gains(added: SpeedUpSet, trial: Measurement, best: Measurement) -> bool:
    """Whether a trial that has kept these new speed-ups is faster than the best before it.

    One process against another says little. So it goes by the trial's own weighing, or by the GPU's time.
    """
    gain = gain_of(trial, over=best)
    if why_data_hides_a_gain(trial):  # A short stretch lives on the batches that workers have made ahead.
        return gain >= _BETWEEN_PROCESSES
    before, after = (side.profile and side.profile.busy_ms for side in (best, trial))
    if any(trial.choice.gains.get(name, 0) >= SMALLEST_GAIN for name in added):
        # They may have kept other speed-ups from working, as a compiler can do to `replay`.
        has_cost_nothing = best.changes <= trial.changes and not (before and after and after > before)
        return gain > (1 / _BETWEEN_PROCESSES if has_cost_nothing else 1)
    has_less_gpu_time = bool(before and after and before >= _LESS_GPU_TIME * after)
    return gain >= (SMALLEST_GAIN if has_less_gpu_time else _GAIN_BEYOND_CHANCE)
