"""The finding on fp32 work that the card's tensor cores would do faster."""

import re

import numpy as np

from gputui.analysis.findings.common import speedup_remedy
from gputui.analysis.findings.idle_gpu import MIN_READINGS
from gputui.analysis.metrics import speedups, timing
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.events import Profile
from gputui.protocol.series import GpuSeries
from gputui.protocol.speedups import SpeedUp
from gputui.units import percent

_FP32_PRODUCT = re.compile(r"sgemm|gemm_f32f32_f32f32")
_VOLTA, _AMPERE = 7, 8
_FP32_PRODUCTS_PCT = 30
"""The share of a profiled step from which they are worth a finding."""
_BUSY_SM_PCT = 50
_NO_TENSOR_CORES = re.compile(r"GTX|MX\d|\bT(400|500|600|1000|1200|2000)\b")
"""Cards of Turing's time that have none."""


def fp32_matmul(run: RunData, metrics: Metrics) -> Finding | None:
    device = run.lead.device
    if not (device and device.cuda and metrics.median_step_ms):
        return None
    capability = float(device.compute_capability or 0)
    if capability >= _AMPERE:
        return _fp32_products(run, metrics) or _fp32_convolutions(run)
    if capability < _VOLTA or _NO_TENSOR_CORES.search(device.name) or not run.lead.facts.computes_in_fp32:
        return None
    return Finding(
        "fp32_matmul",
        "The model runs in fp32, with no autocast.",
        "This card's tensor cores multiply several times as fast, but only in fp16.",
        "Use torch.autocast with float16, and a GradScaler.",
    )


def _fp32_products(run: RunData, metrics: Metrics) -> Finding | None:
    facts, profile = run.lead.facts, speedups.settled_profile(run)
    step_ms = metrics.median_step_ms or 0
    what = _fp32_in_profile(profile, step_ms) if profile else _idle_tensor_cores(run, metrics)
    is_mostly_convolutions = facts.fp32_convolutions and not facts.fp32_matrices
    if what is None and facts.computes_in_fp32 and facts.tf32 is False and not is_mostly_convolutions:
        what = "The model runs in plain fp32, with no autocast and no TF32."
    if what is None:
        return None
    why = "This card's tensor cores multiply several times as fast in bf16 or TF32."
    if "dtype" in run.config.params and run.config.has_built_in_workload:
        return Finding("fp32_matmul", what, why, "Set dtype=bf16.", {"dtype": "bf16"})
    advice = "Use torch.autocast with bfloat16, or torch.set_float32_matmul_precision('high')."
    return Finding("fp32_matmul", what, why, advice, speedup_remedy(run, SpeedUp.TF32))


def _fp32_in_profile(profile: Profile, step_ms: float) -> str | None:
    rows = [row for row in profile.operators if row.kernel and _FP32_PRODUCT.search(row.name)]
    share_pct = min(100 * sum(row.self_device_ms for row in rows) / step_ms, 100)
    what = f"Matrix products in plain fp32 take {percent(share_pct)} of a step."
    return what if share_pct >= _FP32_PRODUCTS_PCT else None


def _idle_tensor_cores(run: RunData, metrics: Metrics) -> str | None:
    facts, sm_pct, tensor_pct = run.lead.facts, metrics.gpu_sm_pct or 0, metrics.gpu_tensor_pct
    in_fp32 = (facts.fp32_matrices or facts.dtype == "fp32") and not facts.autocasts
    # Attention uses them a little even in fp32.
    idle_pct = 2 if facts.autocasts is False else 0.5
    if not in_fp32 or tensor_pct is None or tensor_pct >= idle_pct or sm_pct < _BUSY_SM_PCT:
        return None
    if len(timing.gpu_readings(run, GpuSeries.TENSOR_PCT)) < MIN_READINGS:
        return None
    return f"The weights are in fp32, the SMs are {percent(sm_pct)} active, and the tensor cores are idle."


def _fp32_convolutions(run: RunData) -> Finding | None:
    """cuDNN gives them TF32 by itself, so the tensor cores are not idle."""
    facts, active = run.lead.facts, timing.gpu_readings(run, GpuSeries.SM_PCT)
    if not facts.fp32_convolutions or facts.autocasts or facts.fp32_matrices:
        return None
    is_busy = len(active) >= MIN_READINGS and np.percentile(active, 75) >= _BUSY_SM_PCT
    if not (is_busy or facts.computes_in_fp32):
        return None
    busy = "keep the card busy, and " if is_busy else ""
    return Finding(
        "fp32_matmul",
        f"The convolutions {busy}run on fp32 tensors with no autocast.",
        "In bf16 they move half the bytes, and the tensor cores multiply twice as fast as in TF32.",
        "Use torch.autocast with bfloat16, and the channels_last memory format.",
        speedup_remedy(run, SpeedUp.BF16, SpeedUp.CHANNELS_LAST),
    )
