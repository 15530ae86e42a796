"""A model that goes on learning its training data, and gets worse on the rest."""

import numpy as np

from gputui.analysis.metrics import logged, loss
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.data.series import Floats
from gputui.units import number

_LEAST_EVALUATIONS = 4
_LEAST_RISE = 0.1


def overfitting(run: RunData, metrics: Metrics) -> Finding | None:
    steps, values = logged.last_models_validation(run)
    if len(values) < _LEAST_EVALUATIONS or steps[-1] - steps[0] < 1 or not np.isfinite(values).all():
        return None
    best = int(values.argmin())
    after = values[best + 1 :]
    if len(after) < 2 or not _has_risen(values, best):
        return None
    then, now = loss.late(run, steps[best]), loss.late(run, steps[-1])
    if then is None:  # The best came before the first step.
        then = loss.early(run)
    if then is None or now is None or not now < then - 0.02 * abs(then):
        return None
    return Finding(
        "overfitting",
        f"The validation loss rose from {number(values[best])} at step {steps[best]:,.0f} to "
        f"{number(values[-1])}, while the training loss fell from {number(then)} to {number(now)}.",
        "The model is learning its training data by heart, so the later weights are the worse ones.",
        f"Keep the checkpoint from near step {steps[best]:,.0f}, or stop early. More data, augmentation, "
        "dropout or weight decay put it off.",
    )


def _has_risen(values: Floats, best: int) -> bool:
    """Whether the last values stay above the best's neighbourhood, by far more than they jump about."""
    after = values[best + 1 :]
    last = after[-max(2, len(after) // 4) :]
    # The lowest of noisy values is low by luck.
    reach = len(values) // 10
    floor = float(np.median(values[max(best - reach, 0) : best + reach + 1]))
    noise = float(np.median(np.abs(np.diff(values, 2)))) / 2
    rise = float(np.median(last)) - floor
    is_lasting = min(last[-2:]) > floor + rise / 3
    return bool(is_lasting and rise > max(_LEAST_RISE * abs(floor), 3 * noise))
