"""The checks. Each gives None where it does not apply, and `skip`, never a pass, where it cannot be made."""

import math
from collections.abc import Callable

import numpy as np

from gputui.analysis import causes, summary, throttle
from gputui.runs.run import Run
from gputui.runs.verdict import Check, Metrics
from gputui.units import GB, milliseconds, number, plural

MIN_STEPS_FOR_DRIFT = 9
CPU_TOLERANCES = {"bf16": (5e-2, 2e-3), "fp32": (1e-3, 1e-5)}
"""Relative and absolute, by the dtype on the device."""

_ON_CPU = "the run was on the CPU"


def _made(
    name: str,
    holds: bool,
    detail: str,
    value: float | None = None,
    limit: float | None = None,
    unit: str = "",
) -> Check:
    return Check(name, "pass" if holds else "fail", value, limit, detail, unit)


def _skip(name: str, why: str, limit: float | None = None, unit: str = "") -> Check:
    return Check(name, "skip", None, limit, why, unit)


def _not_yet(run: Run, name: str, limit: float | None = None, unit: str = "") -> Check:
    """For a check whose evidence has not come: it still may, or the run ended first."""
    if run.live and not run.ended:
        return Check(name, "skip", None, limit, "the run is still going", unit, pending=True)
    return _skip(name, "the run ended before it could be made", limit, unit)


def _ran_all_steps(run: Run) -> bool:
    return run.ended and run.lead.steps == run.config.steps


def weights(run: Run, metrics: Metrics) -> Check | None:
    params, facts, device = run.config.params, run.lead.facts, run.lead.device
    if "weights" not in params:
        return None
    if facts.weights == "random":
        return _skip("weights", "random, so pretrained ones are untested")
    if facts.weights is None or facts.weights_device is None or device is None:
        return _not_yet(run, "weights")
    if missing := facts.missing_weights:
        return _made("weights", False, f"the checkpoint lacks {plural(len(missing), 'tensor')}: {missing[0]}")
    wanted = (facts.dtype if run.notice("dtype") else params["dtype"], device.kind)
    got = f"pretrained, in {facts.dtype} on {facts.weights_device}"
    holds = (facts.dtype, facts.weights_device) == wanted
    return _made("weights", holds, got if holds else f"{got}, not in {wanted[0]} on {wanted[1]}")


def completed(run: Run, metrics: Metrics) -> Check | None:
    planned = run.config.steps
    if not run.ended or planned is None:
        return _not_yet(run, "completed", planned, "steps")
    # Counted, not read off the last step's number: a lost record may have held a NaN.
    steps = min(len(rank.series["step_ms"]) for rank in run.ranks.values())
    exits = [node.exit for node in run.nodes.values() if node.exit]
    if any(record.stopped for record in exits) and not run.failures:
        return Check("completed", "skip", steps, planned, "the run was stopped", "steps")
    detail = f"{steps:,} of {plural(planned, 'step')} {'were recorded' if steps < run.lead.steps else 'ran'}"
    clean = not any(record.code for record in exits)
    if steps == planned and not clean:
        detail += ", but the worker did not end well"
    if run.damaged_lines:
        detail += f", and {plural(run.damaged_lines, 'record')} cannot be read"
    return _made(
        "completed", steps == planned and clean and not run.damaged_lines, detail, steps, planned, "steps"
    )


def finite(run: Run, metrics: Metrics) -> Check | None:
    if cause := causes.non_finite(run):
        return _made("finite", False, cause.message[0].lower() + cause.message[1:-1])
    if metrics.initial_loss is None:
        return _not_yet(run, "finite")
    return _made(
        "finite", True, f"no NaN or inf in any loss{' or gradient' * bool(metrics.all_grads_finite)}"
    )


def channels(run: Run, metrics: Metrics) -> Check | None:
    weighted = [name for name, weight in (run.lead.facts.channels or {}).items() if weight]
    if not weighted:
        return None
    if metrics.initial_loss is None:
        return _not_yet(run, "channels")
    first = {name: run.lead.series[name].exactly_at(1) for name in weighted}
    dead = {name: value for name, value in first.items() if not value or not math.isfinite(value)}
    listed = ", ".join(f"{name} {number(value)}" for name, value in (dead or first).items())
    return _made("channels", not dead, listed + " at step 1" * bool(dead))


def loss(run: Run, metrics: Metrics) -> Check | None:
    ratio, initial, final = run.config.checks.max_loss_ratio, metrics.initial_loss, metrics.final_loss
    if ratio is None:
        return _skip("loss", "checks.max_loss_ratio is off")
    if initial is None or final is None:
        return _not_yet(run, "loss", ratio, "×")
    if initial <= 0:
        return _skip("loss", "it did not start above 0, so it has no share to fall to", ratio, "×")
    holds = math.isfinite(initial) and math.isfinite(final) and final < ratio * initial
    if not (_ran_all_steps(run) or (holds and run.live and not run.ended)):
        return _not_yet(run, "loss", ratio, "×")
    if metrics.steps < 2:
        return _skip("loss", "one step cannot show it falling", ratio, "×")
    detail = f"from {number(initial)} to {number(final)}"
    if not holds:
        detail = f"the loss went {detail}, and had to end below {number(ratio * initial)}"
        detail += _rounding_hint(run, metrics)
    return _made("loss", holds, detail, final / initial, ratio, "×")


def _rounding_hint(run: Run, metrics: Metrics) -> str:
    changed_pct, lr = metrics.weights_changed_pct, run.config.params.get("lr", 0)
    # Only a model that was loaded in bf16 keeps its weights in it.
    if run.lead.facts.dtype != "bf16" or run.lead.facts.weights is None or changed_pct is None:
        return ""
    advice = "lr=1e-4 or dtype=fp32" if lr < 1e-4 else "dtype=fp32"
    return (
        f". In bf16 small updates round away, and step 1 changed {number(changed_pct, 2)}% of the weights: "
        f"try {advice}"
    )


def memory(run: Run, metrics: Metrics) -> Check | None:
    limit, peak_gb = run.config.checks.max_peak_mem_gb, metrics.peak_mem_gb
    if limit is None:
        return None
    if run.on_cpu:
        return _skip("memory", _ON_CPU, limit, "GB")
    if peak_gb is None:
        if metrics.steps:
            return _skip("memory", "torch reports no peak for this device", limit, "GB")
        return _not_yet(run, "memory", limit, "GB")
    if peak_gb < limit:
        return _made("memory", True, "peak allocated VRAM", peak_gb, limit, "GB")
    if run.notice("dtype"):
        return Check("memory", "skip", peak_gb, limit, "the limit is for bf16, which this card lacks", "GB")
    detail = f"VRAM peaked at {number(peak_gb)} GB, and had to stay below {limit:g}"
    if run.lead.facts.dtype == "fp32" and metrics.parameters:
        state_gb = 16 * metrics.parameters / GB
        detail += f". In fp32 the weights, gradients and Adam's state alone take {number(state_gb, 2)} GB"
    return _made("memory", False, detail, peak_gb, limit, "GB")


def stable(run: Run, metrics: Metrics) -> Check | None:
    limit, timed = run.config.checks.max_step_drift_pct, run.lead.timed_ms.y
    if limit is None:
        return None
    if run.on_cpu:
        return _skip("stable", _ON_CPU, limit, "%")
    if not _ran_all_steps(run):
        return _not_yet(run, "stable", limit, "%")
    if len(timed) < MIN_STEPS_FOR_DRIFT:
        return _skip("stable", f"it needs {MIN_STEPS_FOR_DRIFT} steps after the warm-up", limit, "%")
    third = len(timed) // 3
    early_ms, late_ms = float(np.median(timed[:third])), float(np.median(timed[-third:]))
    drift_pct = 100 * abs(late_ms - early_ms) / early_ms if early_ms else math.inf
    detail = f"from {milliseconds(early_ms)} to {milliseconds(late_ms)} a step"
    return _made("stable", drift_pct <= limit, detail, drift_pct, limit, "%")


def throttling(run: Run, metrics: Metrics) -> Check | None:
    if run.config.checks.max_step_drift_pct is None:
        return None
    if run.on_cpu:
        return _skip("throttling", _ON_CPU)
    window = summary.timed_window(run)
    found = [throttle.sustained(card, window) if window else None for card in run.used_cards]
    for card, reasons in zip(run.used_cards, found, strict=True):
        if reasons:
            return _made("throttling", False, f"GPU {card.info.index} was held back: {', '.join(reasons)}")
    if not _ran_all_steps(run):
        return _not_yet(run, "throttling")
    if not found or None in found:
        host = run.nodes[0].host
        problem = host.nvml_problem if host else None
        return _skip("throttling", problem or "too few NVML readings during the steps")
    return _made("throttling", True, "no thermal or hardware slowdown lasted")


def matches_cpu(run: Run, metrics: Metrics) -> Check | None:
    if not run.config.checks.matches_cpu:
        return None
    if run.on_cpu:
        return _skip("matches_cpu", _ON_CPU)
    reference = run.lead.facts.cpu_reference
    if not reference or metrics.initial_loss is None:
        return _not_yet(run, "matches_cpu")
    rtol, atol = CPU_TOLERANCES["fp32" if run.lead.facts.dtype == "fp32" else "bf16"]
    candidates = []
    for name, expected in reference.items():
        got = run.lead.series[name].exactly_at(1)
        error, allowed = math.nan if got is None else abs(got - expected), atol + rtol * abs(expected)
        detail = f"{name} {number(got)}, CPU {number(expected)}"
        check = _made("matches_cpu", error <= allowed, detail, error, allowed)
        candidates.append((error / allowed if math.isfinite(error) else math.inf, check))
    return max(candidates, key=lambda pair: pair[0])[1]


CheckFunction = Callable[[Run, Metrics], Check | None]
TRAINING: tuple[CheckFunction, ...] = (
    weights,
    completed,
    finite,
    channels,
    loss,
    memory,
    stable,
    throttling,
    matches_cpu,
)
MAIN = "loss"


def evaluate(run: Run, metrics: Metrics) -> list[Check]:
    return [check for function in TRAINING if (check := function(run, metrics))]
