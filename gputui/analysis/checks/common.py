"""Checks that several kinds of run share: weights, completion, NaNs, VRAM, step drift and throttling."""

import math

import numpy as np

from gputui.analysis.checks.outcomes import (
    ON_CPU,
    ONLY_A_LOG,
    judged,
    not_yet,
    ran_all_steps,
    skip,
    why_losses_are_missing,
)
from gputui.analysis.failure import causes, nans
from gputui.analysis.metrics import power, timing
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Check
from gputui.data.run import RunData
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.units import GB, milliseconds, number, plural

MIN_STEPS_FOR_DRIFT = 9


def weights(run: RunData, metrics: Metrics) -> Check | None:
    params, facts, device = run.config.params, run.lead.facts, run.lead.device
    if "weights" not in params:
        return None
    if facts.weights == "random":
        return skip("weights", "random, so pretrained ones are untested")
    if facts.weights is None or facts.weights_device is None or device is None:
        return not_yet(run, "weights")
    if missing := facts.missing_weights:
        return judged(
            "weights", False, f"the checkpoint lacks {plural(len(missing), 'tensor')}: {missing[0]}"
        )
    dtype = run.lead.weights_dtype
    wanted = (facts.dtype if run.has_notice(Topic.DTYPE_FALLBACK) else params["dtype"], device.kind)
    got = f"pretrained, in {dtype} on {facts.weights_device}"
    holds = (dtype, facts.weights_device) == wanted
    return judged("weights", holds, got if holds else f"{got}, not in {wanted[0]} on {wanted[1]}")


def completed(run: RunData, metrics: Metrics) -> Check | None:
    planned = run.config.steps
    if not run.ended or planned is None:
        return not_yet(run, "completed", planned, "steps")
    # Counted, not read off the last step's number: a lost record may have held a NaN.
    steps = min(
        len(run.ranks[n].series[StepSeries.STEP_MS]) if n in run.ranks else 0 for n in range(run.world_size)
    )
    exits = [node.exit for node in run.nodes.values() if node.exit]
    if causes.was_stopped(run):
        return Check("completed", "skip", steps, planned, "the run was stopped", "steps")
    detail = f"{steps:,} of {plural(planned, 'step')} {'were recorded' if steps < run.lead.steps else 'ran'}"
    clean = not any(record.code for record in exits)
    if steps == planned and not clean:
        detail += ", but the worker did not end well"
    if run.damaged_lines:
        detail += f", and {plural(run.damaged_lines, 'record')} cannot be read"
    return judged(
        "completed", steps == planned and clean and not run.damaged_lines, detail, steps, planned, "steps"
    )


def finite(run: RunData, metrics: Metrics) -> Check | None:
    if cause := nans.non_finite(run):
        sentence = cause.message.partition(". ")[0].removesuffix(".")
        return judged("finite", False, sentence[0].lower() + sentence[1:])
    if not metrics.steps:
        return not_yet(run, "finite")
    if missing := why_losses_are_missing(run):
        return skip("finite", missing)
    if not run.traits.has_engines:
        return judged("finite", True, "no NaN or inf in any result")
    what = "any loss or gradient" if metrics.all_grads_finite else "any loss"
    return judged("finite", True, f"no NaN or inf in {what}")


def memory(run: RunData, metrics: Metrics) -> Check | None:
    limit, peak_gb = run.config.checks.max_peak_mem_gb, metrics.peak_mem_gb
    if limit is None:
        return None
    if run.on_cpu:
        return skip("memory", ON_CPU, limit, "GB")
    if peak_gb is None:
        if run.from_log or not run.traits.runs_here:
            return skip("memory", ONLY_A_LOG, limit, "GB")
        if metrics.steps:
            return skip("memory", "torch reports no peak for this device", limit, "GB")
        return not_yet(run, "memory", limit, "GB")
    if peak_gb < limit:
        return judged("memory", True, "peak allocated VRAM", peak_gb, limit, "GB")
    if run.has_notice(Topic.DTYPE_FALLBACK):
        return Check("memory", "skip", peak_gb, limit, "the limit is for bf16, which this card lacks", "GB")
    detail = f"VRAM peaked at {number(peak_gb)} GB, and had to stay below {limit:g}"
    if run.lead.weights_dtype == "fp32" and metrics.parameters and run.traits.has_engines:
        state_gb = 16 * metrics.parameters / GB
        detail += f". In fp32 the weights, gradients and Adam's state alone take {number(state_gb, 2)} GB"
    return judged("memory", False, detail, peak_gb, limit, "GB")


def stable(run: RunData, metrics: Metrics) -> Check | None:
    limit, timed = run.config.checks.max_step_drift_pct, timing.undisturbed_ms(run)
    if limit is None:
        return None
    if run.on_cpu:
        return skip("stable", ON_CPU, limit, "%")
    if not ran_all_steps(run):
        return not_yet(run, "stable", limit, "%")
    if len(timed) < MIN_STEPS_FOR_DRIFT:
        return skip("stable", f"it needs {MIN_STEPS_FOR_DRIFT} steps after the warm-up", limit, "%")
    third = len(timed) // 3
    early_ms, late_ms = float(np.median(timed[:third])), float(np.median(timed[-third:]))
    drift_pct = 100 * abs(late_ms - early_ms) / early_ms if early_ms else math.inf
    detail = f"from {milliseconds(early_ms)} to {milliseconds(late_ms)} a step"
    return judged("stable", drift_pct <= limit, detail, drift_pct, limit, "%")


def throttling(run: RunData, metrics: Metrics) -> Check | None:
    """`no_slowdown`, for a run whose step time has a limit on its drift."""
    return None if run.config.checks.max_step_drift_pct is None else no_slowdown(run, metrics)


def no_slowdown(run: RunData, metrics: Metrics) -> Check | None:
    if not (run.traits.runs_here or run.traits.is_attached):
        return skip("throttling", ONLY_A_LOG)
    if run.on_cpu:
        return skip("throttling", ON_CPU)
    window = timing.busy_window(run)
    found = [power.sustained_slowdowns(card, window) if window else None for card in run.used_cards]
    for card, reasons in zip(run.used_cards, found, strict=True):
        if reasons:
            return judged("throttling", False, f"GPU {card.info.index} was held back: {', '.join(reasons)}")
    if not ran_all_steps(run):
        return not_yet(run, "throttling")
    if not found or None in found:
        host = run.nodes[0].host
        problem = host.nvml_problem if host else None
        return skip("throttling", problem or "too few NVML readings during the steps")
    return judged("throttling", True, "no thermal or hardware slowdown lasted")
