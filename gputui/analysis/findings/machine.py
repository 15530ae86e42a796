"""A card that is unused, held back, shared or badly used, and a rank that the others wait for."""

import re
import statistics

import numpy as np

from gputui.analysis import ranks, throttle, timing
from gputui.analysis.findings.mistakes import at
from gputui.analysis.findings.waiting import MIN_READINGS
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.events import Profile
from gputui.protocol.series import GpuSeries
from gputui.units import card_name, milliseconds, percent

_FP32_PRODUCT = re.compile(r"sgemm|gemm_f32f32_f32f32")


def gpu_unused(run: RunData, metrics: Metrics) -> Finding | None:
    device, facts = run.lead.device, run.lead.facts
    # Only the probe says whether the CPU was chosen, so presets and older runs have no such finding.
    if not (run.on_cpu and device and run.cards) or facts.cpu_by_choice is not False:
        return None
    advice = "Move the model and each batch with .to('cuda'). If torch sees no GPU, run `gputui doctor`."
    if device.cuda is None:
        advice = f"torch {device.torch} is built without CUDA. Install a build that has it."
    card = next(iter(run.cards.values()))
    return Finding(
        "gpu_unused",
        f"It trains on the CPU{at(facts.backward_line)}, although the machine has a GPU "
        f"({card_name(card.info.name)}).",
        "Most models train many times as fast on a GPU.",
        f"{advice} If the CPU is meant, set CUDA_VISIBLE_DEVICES to nothing.",
    )


def throttled(run: RunData, metrics: Metrics) -> Finding | None:
    window = timing.timed_window(run)
    for card in run.used_cards:
        if window and (reasons := throttle.sustained(card, window)):
            vitals = [
                f"{np.median(values):.0f} {name.unit}"
                for name in (GpuSeries.CLOCK_MHZ, GpuSeries.TEMPERATURE_C, GpuSeries.POWER_W)
                if len(values := card.series[name].values_between(*window))
            ]
            return Finding(
                "throttled",
                f"GPU {card.info.index} is held back by {' and '.join(reasons)}"
                + (f", at {', '.join(vitals)}." if vitals else "."),
                "It lowers its clock to protect itself, and every step pays for that.",
                "Check its cooling and its power supply. On a rented machine, ask for another.",
            )
    return None


def shared_gpu(run: RunData, metrics: Metrics) -> Finding | None:
    window = timing.timed_window(run)
    if not window:
        return None
    for card in run.used_cards:
        listed = card.series[GpuSeries.PROCESSES].values_between(*window)
        own = card.series[GpuSeries.OWN_PROCESSES].values_between(*window)
        if len(listed) < 2 or len(listed) != len(own):
            continue
        known = bool(own.any())
        # Where ids cannot be matched, any rank of this machine may have a context on the card.
        others = int(np.median(listed - (own if known else run.world_size // run.config.nnodes)))
        if others > 0:
            who = "1 other process" if others == 1 else f"{others} other processes"
            return Finding(
                "shared_gpu",
                f"GPU {card.info.index} is shared with {who}{'' if known else ' (owner unknown)'}.",
                "They compete for its time and memory, so this run's speed and readings are not its own.",
                "Find them with nvidia-smi on the host, or take a free card with CUDA_VISIBLE_DEVICES.",
            )
    return None


def straggler(run: RunData, metrics: Metrics) -> Finding | None:
    work = ranks.work_by_rank(run)
    if len(work) < 2 or metrics.timed_steps < 20 or not metrics.median_step_ms:
        return None
    slowest = max(work, key=work.__getitem__)
    slow_ms = work.pop(slowest)
    usual_ms = statistics.median(work.values())
    waiting_pct = 100 * (slow_ms - usual_ms) / metrics.median_step_ms
    if slow_ms < max(1.5 * usual_ms, usual_ms + 2) or waiting_pct < 20:
        return None
    return Finding(
        "straggler",
        f"Rank {slowest} takes {milliseconds(slow_ms)} outside the backward pass, and the others "
        f"{milliseconds(usual_ms)}.",
        f"All ranks wait for it, for {percent(min(waiting_pct, 100))} of each step.",
        "Look for work that only it does, such as logging, and for larger batches or a slower card there.",
    )


def fp32_matmul(run: RunData, metrics: Metrics) -> Finding | None:
    device = run.lead.device
    if not (device and device.cuda and float(device.compute_capability or 0) >= 8 and metrics.median_step_ms):
        return None
    profile = run.lead.profiles.get("torch")
    what = _fp32_in_profile(profile, metrics.median_step_ms) if profile else _idle_tensor_cores(run, metrics)
    if what is None:
        return _fp32_convolutions(run, metrics)
    why = "This card's tensor cores multiply several times as fast in bf16 or TF32."
    if "dtype" in run.config.params and run.config.has_built_in_workload:
        return Finding("fp32_matmul", what, why, "Set dtype=bf16.", {"dtype": "bf16"})
    advice = "Use torch.autocast with bfloat16, or torch.set_float32_matmul_precision('high')."
    return Finding("fp32_matmul", what, why, advice)


def _fp32_in_profile(profile: Profile, step_ms: float) -> str | None:
    rows = [row for row in profile.operators if row.kernel and _FP32_PRODUCT.search(row.name)]
    share_pct = min(100 * sum(row.self_device_ms for row in rows) / step_ms, 100)
    return f"Matrix products in plain fp32 take {percent(share_pct)} of a step." if share_pct >= 30 else None


def _idle_tensor_cores(run: RunData, metrics: Metrics) -> str | None:
    facts, sm_pct, tensor_pct = run.lead.facts, metrics.gpu_sm_pct or 0, metrics.gpu_tensor_pct
    in_fp32 = (facts.fp32_matrices or facts.dtype == "fp32") and not facts.autocasts
    # Attention uses them a little even in fp32.
    idle_pct = 2 if facts.autocasts is False else 0.5
    if not in_fp32 or tensor_pct is None or tensor_pct >= idle_pct or sm_pct < 50:
        return None
    if len(timing.gpu_readings(run, GpuSeries.TENSOR_PCT)) < MIN_READINGS:
        return None
    return f"The weights are in fp32, the SMs are {percent(sm_pct)} active, and the tensor cores are idle."


def _fp32_convolutions(run: RunData, metrics: Metrics) -> Finding | None:
    """cuDNN gives them TF32 by itself, so the tensor cores are not idle."""
    facts, active = run.lead.facts, timing.gpu_readings(run, GpuSeries.SM_PCT)
    if not facts.fp32_convolutions or facts.autocasts or facts.fp32_matrices:
        return None
    if len(active) < MIN_READINGS or np.percentile(active, 75) < 50:
        return None
    return Finding(
        "fp32_matmul",
        "The convolutions keep the card busy, and run on fp32 tensors with no autocast.",
        "In bf16 they move half the bytes, and the tensor cores multiply twice as fast as in TF32.",
        "Use torch.autocast with bfloat16, and the channels_last memory format.",
    )
