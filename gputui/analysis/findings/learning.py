"""Training that goes wrong without failing."""

import numpy as np

from gputui.runs.run import Run
from gputui.runs.verdict import Finding, Metrics
from gputui.units import number

_CANDIDATES = 8
_BEFORE = 100
_LASTING = 3


def loss_spike(run: Run, metrics: Metrics) -> Finding | None:
    """Far above the noise of the steps before, and more than one hard batch: it lasts, or undoes training."""
    loss = run.lead.series["loss"]
    steps, values = loss.outline()
    if len(steps) < 30 or loss.first_non_finite():
        return None
    start = abs(float(values[0]))
    with np.errstate(all="ignore"):
        jumps = np.argsort(np.diff(values))[-_CANDIDATES:] + 1
    for step in steps[jumps][::-1]:
        before, after = loss.around(step, _BEFORE, _BEFORE)
        # On a long run the candidate is the top of its spike, so the steps just before it are left out.
        calm, near = before[:-10], np.concatenate([before[-10:], after])
        if len(calm) < 15 or max(np.abs(calm).max(), abs(after[0])) > 1e300:
            continue
        usual, peak = float(np.median(calm[-30:])), float(after[:10].max())
        noise = float(np.abs(np.diff(calm[-50:])).max())
        line = usual + max(4 * noise, 0.15 * start, 0.3 * abs(usual))
        if peak > line and ((near[:20] > line).sum() >= _LASTING or peak >= usual + start):
            return Finding(
                "loss_spike",
                f"The loss jumped from about {number(usual)} to {number(peak)} near step {step:,.0f}.",
                "A spike can undo much of the training, and often comes before divergence.",
                "Lower the learning rate, clip the gradients, or look at the data of that step.",
            )
    return None


def vanishing_updates(run: Run, metrics: Metrics) -> Finding | None:
    changed_pct, params = metrics.weights_changed_pct, run.config.params
    if run.lead.facts.dtype != "bf16" or changed_pct is None or changed_pct >= 5 or params.get("lr") == 0:
        return None
    settable = run.lead.facts.weights is not None
    return Finding(
        "vanishing_updates",
        f"The first update changed only {number(changed_pct, 2)}% of the weights.",
        "bf16 keeps under three digits, so an update below 0.2% of its weight rounds away.",
        "Set dtype=fp32, or raise lr."
        if settable
        else "Keep the weights in fp32 and use autocast, or raise lr.",
        {"dtype": "fp32"} if settable else None,
    )
