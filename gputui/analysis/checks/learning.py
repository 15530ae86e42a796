"""The `learning` check, which fails a command or a log that cannot have trained at all."""

import numpy as np

from gputui import events
from gputui.analysis.checks.dead_gradients import dead_gradients
from gputui.analysis.checks.outcomes import judged, not_yet, skip
from gputui.analysis.failure import nans
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Check
from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.protocol.series import StepSeries
from gputui.units import number, plural

LEAST_STEPS = 20
_MAY_BE_ROUNDED_AWAY = 0.1
WEIGHTS_CHANGE = "the weights change, and stay finite"
ONLY_ZEROS = "every loss is exactly 0, and nothing shows the gradients"

_OBSTACLES = {
    "no_backward": "backward() is never called",
    "detached": "the loss is cut off from the weights, as by detach() or a new tensor made from its value",
    "never_stepped": "the optimizer's step() is never called",
    "frozen": "all of the optimizer's weights are frozen, with requires_grad off",
    "other_weights": "the optimizer holds other weights than the model's, as when the model is built again "
    "after it",
}
_GRADIENTS = {
    "none": "the weights have no gradients at the update, as when zero_grad() comes between backward() and "
    "step()",
    "zero": "every gradient is exactly 0, as when zero_grad() comes after backward(), or the loss is "
    "multiplied by 0",
    "not_finite": "the gradients are never finite, so the scaler skips each step",
    "finite": "the updates round away, as the learning rate is too small for the weights' dtype",
}
_ZERO_RATE = "the learning rate stays 0, as when a warm-up's scheduler is never stepped"


def learning(run: RunData, metrics: Metrics) -> Check | None:
    """A loss that only fails to fall is no failure."""
    if run.config.checks.learning is False:
        return None
    if nans.non_finite(run):
        return skip("learning", "the run has a NaN")
    for find in (
        _bad_weights,
        _all_skipped,
        _all_zero,
        _unchanged,
        _only_decay,
        _printed_standstill,
        _printed_collapse,
        dead_gradients,
    ):
        if problem := find(run):
            return judged("learning", False, problem)
    if any(record.changed for record in run.learning):
        return judged("learning", True, WEIGHTS_CHANGE)
    losses = run.lead.series[StepSeries.LOSS]
    if not run.ended or not len(losses):
        return not_yet(run, "learning")
    if not run.from_log:
        if run.learning and run.steps_made < LEAST_STEPS:
            return skip("learning", f"no weight changed in {plural(run.steps_made, 'step')}")
        return skip("learning", "no weights were seen")
    if not losses.y.any():
        if not run.lead.series[StepSeries.GRAD_NORM].y.any():
            return skip("learning", ONLY_ZEROS)
    elif losses.y.min() == losses.y.max():
        return skip("learning", "the printed loss never changes")
    return judged("learning", True, "nothing that is printed shows a standstill")


def _latest(run: RunData) -> list[events.Learning]:
    return list({(record.rank, record.process): record for record in run.learning}.values())


def _bad_weights(run: RunData) -> str | None:
    bad = next((record for record in _latest(run) if record.bad_by_step is not None), None)
    if bad is None and not any(account.nan_weights for account in run.accounts):
        return None
    which = "it ended with NaN in them"
    if bad:
        which = f"{bad.bad_weight or 'one of them'} held NaN or inf by step {bad.bad_by_step:,}"
    why = "The loss hides it, as with nan_to_num, or it came with the last update"
    return f"the weights are not finite: {which}. {why}"


def _all_skipped(run: RunData) -> str | None:
    steps, skipped = run.steps_made, len(run.lead.series[StepSeries.SKIPPED])
    # A step's mark may arrive after its end, and a scaler skips its first few to find its scale.
    is_settled = (run.ended and skipped == steps) or (
        skipped >= LEAST_STEPS and skipped == len(run.lead.series[StepSeries.LOSS])
    )
    if not (skipped and is_settled) or any(record.changed for record in run.learning):
        return None
    if skipped < LEAST_STEPS:
        why = "the gradients overflowed, and the run ended before the scaler had found its scale"
    else:
        why = "the gradients are NaN or inf at any loss scale"
    return f"the scaler skipped every one of {plural(skipped, 'step')}: {why}"


def _all_zero(run: RunData) -> str | None:
    if not _stays_zero(run, run.lead.series[StepSeries.LOSS]):
        return None
    seen = {record.gradients for record in _latest(run)} - {None, "none"}
    if seen != {"zero"} and not (not seen and _stays_zero(run, run.lead.series[StepSeries.GRAD_NORM])):
        return None
    why = "every label may be masked, as with -100 after a cut, or the loss multiplied by 0"
    return f"the loss and the gradients stay exactly 0: {why}"


def _unchanged(run: RunData) -> str | None:
    records = _latest(run)
    if not records or any(record.changed for record in run.learning):
        return None
    record = min(records, key=lambda latest: latest.unchanged_steps)
    if record.unchanged_steps < LEAST_STEPS:
        return None
    if record.obstacle:
        why = _OBSTACLES[record.obstacle]
    elif record.zero_rate:
        why = _ZERO_RATE
    else:
        why = _GRADIENTS.get(record.gradients or "", "no update reaches them")
    steps = plural(record.unchanged_steps, "step")
    is_all = run.ended and record.obstacle != "no_backward"
    return f"no weight changed in {steps if is_all else f'the first {steps}'}: {why}"


def _only_decay(run: RunData) -> str | None:
    records = _latest(run)
    if not records or not all(record.only_decays for record in records):
        return None
    return f"only weight decay moves the weights: {_GRADIENTS['zero']}"


def _printed_standstill(run: RunData) -> str | None:
    """A log may print a 0 that is rounded or never filled in, so a loss that falls overrules it."""
    series = run.lead.series
    if not run.from_log or _falls(series[StepSeries.LOSS]):
        return None
    no_rate, no_gradient = (_stays_zero(run, series[name]) for name in (StepSeries.LR, StepSeries.GRAD_NORM))
    if no_rate and no_gradient:
        return "the learning rate and the gradient norm stay 0, as when a scaler skips every step"
    if no_rate:
        return _ZERO_RATE
    if no_gradient:
        return "the gradient norm stays exactly 0: the loss does not depend on the weights"
    norms = series[StepSeries.GRAD_NORM]
    if len(norms) >= LEAST_STEPS and not np.isfinite(norms.y).any():
        return "the gradient norm is never finite, so a scaler skips every step"
    return None


def _printed_collapse(run: RunData) -> str | None:
    """A loss that was learnt gets to 0 by degrees. One that drops there at a stroke is a hidden NaN."""
    losses = run.lead.series[StepSeries.LOSS]
    if not run.from_log or losses.last != 0 or not losses.first:
        return None
    last = int(np.flatnonzero(losses.y)[-1])
    zeros, steps = len(losses) - 1 - last, losses.x[-1] - losses.x[last]
    is_a_drop = losses.y[last] > max(0.3 * abs(losses.first), _MAY_BE_ROUNDED_AWAY)
    if zeros < 3 or (steps < LEAST_STEPS and steps > zeros) or not is_a_drop:
        return None
    norms = run.lead.series[StepSeries.GRAD_NORM]
    later_norms = set(norms.y[norms.x > losses.x[last + 1]].tolist())
    # A hinge loss is 0 now and then, and a log with few lines may hide the degrees.
    was_steady = last >= 4 and losses.y[:last].all()
    if len(later_norms) > 1 or not (later_norms or was_steady):
        return None
    why = "Trainer logs a NaN loss as 0, and so does a batch whose labels are all masked"
    drop = f"from {number(losses.y[last])} to exactly 0 at step {losses.x[last + 1]:,.0f}"
    return f"the loss drops {drop}, and stays there: {why}"


def _stays_zero(run: RunData, series: Series) -> bool:
    """Where a log has no counter, a line may stand for many steps, so a few lines are enough."""
    is_long = run.steps_made >= LEAST_STEPS or (run.from_log and run.ended and len(series) >= 3)
    return bool(is_long and len(series) > 1 and series.first == 0 and not series.y.any())


def _falls(losses: Series) -> bool:
    """Whether the last third is lower than the first, by far more than the noise between two steps."""
    values, third = losses.y, max(len(losses) // 3, 1)
    if len(values) < 2:
        return False
    noise = float(np.std(np.diff(values))) / np.sqrt(third)
    return bool(values[:third].mean() - values[-third:].mean() > 3 * noise)
