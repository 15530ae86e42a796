"""The check of an inference run."""

from gputui.analysis.checks.base import judged, not_yet, skip
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Check
from gputui.data.run import RunData
from gputui.protocol.series import StepSeries
from gputui.units import number


def logits(run: RunData, metrics: Metrics) -> Check | None:
    limit, drift = run.config.checks.max_logit_drift, run.lead.series[StepSeries.LOGIT_DRIFT]
    if limit is None:
        return skip("logits", "checks.max_logit_drift is off")
    if drift.first_non_finite():
        return judged("logits", False, "they are not finite")
    if len(drift) < 2:
        return (
            skip("logits", "one pass cannot repeat") if run.ended and len(drift) else not_yet(run, "logits")
        )
    worst = float(drift.y.max())
    if worst > limit:
        step = drift.x[drift.y.argmax()]
        return judged(
            "logits", False, f"pass {step:,.0f} differs from the first by {number(worst)}", worst, limit
        )
    return judged("logits", True, f"finite, and they repeat over {len(drift):,} passes", worst, limit)
