"""The checks of a training or inference preset."""

import math

from gputui.analysis.checks.outcomes import ON_CPU, judged, not_yet, ran_all_steps, skip
from gputui.analysis.metrics.loss import lead_curve
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Check
from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.protocol.series import StepSeries
from gputui.units import number

CPU_TOLERANCES = {"bf16": (5e-2, 2e-3), "autocast": (5e-3, 1e-3), "fp32": (1e-3, 1e-5)}
"""The relative and the absolute tolerance: for bf16 weights, fp32 weights computed in bf16, and fp32."""


def channels(run: RunData, metrics: Metrics) -> Check | None:
    weighted = [name for name, weight in (run.lead.facts.channels or {}).items() if weight]
    if not weighted:
        return None
    if metrics.initial_loss is None:
        return not_yet(run, "channels")
    first = {name: run.lead.column(name).exactly_at(1) for name in weighted}
    dead = {name: value for name, value in first.items() if not value or not math.isfinite(value)}
    listed = ", ".join(f"{name} {number(value)}" for name, value in (dead or first).items())
    return judged("channels", not dead, f"{listed} at step 1" if dead else listed)


def loss(run: RunData, metrics: Metrics) -> Check | None:
    checks, initial, final = run.config.checks, metrics.initial_loss, metrics.final_loss
    if checks.max_loss_ratio is None and checks.max_final_loss is None:
        return skip("loss", "checks.max_loss_ratio is off")
    if initial is None or final is None:
        return not_yet(run, "loss")
    target = loss_target(run)
    if target is None:
        return skip("loss", "it did not start above 0, so it has no share to fall to")
    holds = math.isfinite(initial) and math.isfinite(final) and final < target
    if not (ran_all_steps(run) or (holds and run.is_running)):
        return not_yet(run, "loss")
    if metrics.steps < 2:
        return skip("loss", "one step cannot show it falling")
    detail = f"from {number(initial)} to {number(final)}"
    if not holds:
        detail = (
            f"the loss went {detail}, and had to end below {number(target)}{_rounding_hint(run, metrics)}"
        )
    if target == checks.max_final_loss:
        return judged("loss", holds, detail, final, target)
    return judged("loss", holds, detail, final / initial, checks.max_loss_ratio, "×")


def loss_target(run: RunData) -> float | None:
    """What the loss must end below: the stricter of the two limits."""
    checks, initial = run.config.checks, lead_curve(run).first
    targets = [] if checks.max_final_loss is None else [checks.max_final_loss]
    if checks.max_loss_ratio is not None and initial is not None and 0 < initial < math.inf:
        targets.append(checks.max_loss_ratio * initial)
    return min(targets, default=None)


def replicas(run: RunData, metrics: Metrics) -> Check | None:
    if (run.config.nproc or 1) * run.config.nnodes == 1:
        return None
    digests = [run.ranks[n].facts.weights_digest if n in run.ranks else None for n in range(run.world_size)]
    if None in digests:
        return not_yet(run, "replicas")
    if odd := [str(n) for n, digest in enumerate(digests) if digest != digests[0]]:
        return judged("replicas", False, f"rank {', '.join(odd)} ended with other weights than rank 0")
    return judged("replicas", True, f"all {len(digests)} ranks ended with the same weights")


def _rounding_hint(run: RunData, metrics: Metrics) -> str:
    changed_pct, lr = metrics.weights_changed_pct, run.config.params.get("lr", 0)
    if run.lead.weights_dtype != "bf16" or not run.config.has_built_in_workload or changed_pct is None:
        return ""
    advice = "lr=1e-4 or dtype=fp32" if lr < 1e-4 else "dtype=fp32"
    return (
        f". In bf16 small updates round away, and step 1 changed {number(changed_pct, 2)}% of the weights: "
        f"try {advice}"
    )


def _cpu_tolerances(rank: Rank) -> tuple[float, float]:
    if rank.facts.dtype == "fp32":
        return CPU_TOLERANCES["fp32"]
    return CPU_TOLERANCES["bf16" if rank.weights_dtype in ("bf16", "fp16") else "autocast"]


def matches_cpu(run: RunData, metrics: Metrics) -> Check | None:
    if not run.config.checks.matches_cpu:
        return None
    if run.on_cpu:
        return skip("matches_cpu", ON_CPU)
    reference = run.lead.facts.cpu_reference
    if not reference or metrics.initial_loss is None:
        return not_yet(run, "matches_cpu")
    rtol, atol = _cpu_tolerances(run.lead)
    candidates = []
    for name, expected in reference.items():
        got = run.lead.column(name).exactly_at(1)
        error, allowed = math.nan if got is None else abs(got - expected), atol + rtol * abs(expected)
        detail = f"{name} {number(got)}, CPU {number(expected)}"
        check = judged("matches_cpu", error <= allowed, detail, error, allowed)
        candidates.append((error / allowed if math.isfinite(error) else math.inf, check))
    return max(candidates, key=lambda pair: pair[0])[1]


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
