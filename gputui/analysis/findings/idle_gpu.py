"""Findings on a GPU that idles: waiting for data, for kernel launches, or for a host that syncs with it."""

import numpy as np

from gputui.analysis.findings.common import auto_remedy, has_rewards, speedup_remedy
from gputui.analysis.metrics import progress, speedups, time_split, timing
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.protocol.notices import Topic
from gputui.protocol.series import GpuSeries, Phase, StepSeries
from gputui.protocol.speedups import SpeedUp
from gputui.units import milliseconds, percent

MIN_READINGS = 5
_MIN_STEPS = 20
_MANY_SYNCS = 10
_LONG_BLOCKED_SHARE = 0.2
"""Fewer syncs count too, if the host waits in them for this share of a step."""
_IDLE_FROM_SYNCS_PCT = 15
_DATA_WAITS = ((30, 2), (15, 5))
"""The percentage of the time and the ms a step that data must take. Either pair is enough."""
_DATA_IN_EACH_HALF_PCT = 10
_LOW_BUSY_PCT = 50
_LOW_SM_PCT = 15
"""Both are shares of the time in which kernels are due."""


def input_bound(run: RunData, metrics: Metrics) -> Finding | None:
    waits, timed = (
        run.lead.series[StepSeries.DATA_MS].after(speedups.settled_after(run)),
        speedups.settled_ms(run),
    )
    if min(len(waits), len(timed)) < _MIN_STEPS:
        return None
    split = time_split.recent(run)
    wait_ms, share_pct = split.mean_ms(Phase.DATA), split.share_pct(Phase.DATA)
    if metrics.time_pct and len(timed) <= timing.SAMPLE_SIZE:
        share_pct = metrics.time_pct[Phase.DATA]  # It has what follows the last step too.
    # A cache that is cold at first, or one long wait, is not what the job will be like.
    half = len(split.steps) // 2
    lasting_pct = min(split.of(part).share_pct(Phase.DATA) for part in (slice(half), slice(half, None)))
    is_long = any(share_pct >= least_pct and wait_ms >= least_ms for least_pct, least_ms in _DATA_WAITS)
    if not is_long or lasting_pct < _DATA_IN_EACH_HALF_PCT:
        return None
    advice = (
        "Give the DataLoader more num_workers, with pin_memory and persistent_workers, or prepare the data "
        "ahead of time. Data that is already in memory is quickest with no workers."
    )
    if SpeedUp.WORKERS in speedups.in_use(run):
        advice = (
            "The loader has its workers already. Prepare the data ahead of time, or do that work on the GPU."
        )
    return Finding(
        "input_bound",
        f"A step waits {milliseconds(wait_ms)} for data, {percent(share_pct)} of its time"
        f"{_when(run, split)}.",
        "Nothing trains while it waits, so a faster card would not help.",
        advice,
        auto_remedy(run),
    )


def _when(run: RunData, split: time_split.Split) -> str:
    waits_ms = split.parts_ms[:, time_split.PARTS.index(Phase.DATA)]
    starts_an_epoch = run.lead.series[StepSeries.HAS_PAUSE].lookup(split.steps)[0]
    epoch = progress.epoch(run)
    if (
        epoch
        and epoch.steps
        and starts_an_epoch.mean() < 0.3
        and waits_ms[starts_an_epoch].sum() > 0.6 * waits_ms.sum()
    ):
        return f", mostly as the loader starts again every {epoch.steps:,} steps"
    return ", in bursts" if np.median(waits_ms) < 0.3 * waits_ms.mean() else ""


def host_sync(run: RunData, metrics: Metrics) -> Finding | None:
    profile = speedups.settled_profile(run)
    if not (profile and profile.syncs and metrics.median_step_ms):
        return None
    count, idle_pct = sum(profile.syncs.values()), 100 - (_working_pct(run, metrics) or 100)
    blocked_ms = sum(row.self_cpu_ms for row in profile.operators if row.name == "cudaStreamSynchronize")
    # Nearly every loop has a few, and they cost nothing unless both sides spend time waiting.
    is_harmless = count < _MANY_SYNCS and blocked_ms < _LONG_BLOCKED_SHARE * metrics.median_step_ms
    if idle_pct < _IDLE_FROM_SYNCS_PCT or is_harmless:
        return None
    lines = [f"{line.rpartition('/')[2]} ({times:.3g}×)" for line, times in list(profile.syncs.items())[:3]]
    times = "once" if count == 1 else f"{count:.3g} times"
    return Finding(
        "host_sync",
        f"The host waits for the GPU {times} a step, at {', '.join(lines)}, and the GPU idles "
        f"{percent(idle_pct)} of the time.",
        "Each wait empties the GPU's queue, so the two take turns and do not work at once.",
        "Keep values on the GPU and read them every few steps. Look for .item(), .cpu() and `if tensor`.",
    )


def launch_bound(run: RunData, metrics: Metrics) -> Finding | None:
    facts = run.lead.facts
    # Tiering waits for its copies, and gloo for the host, by design.
    if run.on_cpu or metrics.moved_gb or facts.backend == "gloo":
        return None
    seen = _idleness(run, metrics)
    if seen is None:
        return None
    remedy = auto_remedy(run) or speedup_remedy(run, SpeedUp.CUDA_GRAPHS)
    advice = "Raise the batch size, or use torch.compile with mode='reduce-overhead', or a CUDA graph."
    why = "Its kernels are too small and too many, so launching them takes longer than running them."
    if speedups.in_use(run) & speedups.REPLAYING:
        why = (
            "Its passes are replayed as CUDA graphs already. What is left is small kernels, or other Python."
        )
        advice = "Raise the batch size, or see with --profile python what runs between the passes."
    can_capture = run.traits.has_engines and not run.has_notice(Topic.ENGINE_FALLBACK)
    if can_capture and facts.engine != "compile":
        remedy = {"engine": "graph" if facts.engine == "eager" else "compile"}
        advice = (
            "Set engine=graph, which launches the whole step at once."
            if facts.engine == "eager"
            else "Set engine=compile, which fuses small kernels, or raise the batch size."
        )
    return Finding("launch_bound", seen, why, advice, remedy)


def _idleness(run: RunData, metrics: Metrics) -> str | None:
    busy_pct, sm_pct, working_pct = metrics.gpu_busy_pct, metrics.gpu_sm_pct, _working_pct(run, metrics)
    launching = _launching_share(metrics)
    # An agent's forward pass spans its environment's moves too.
    forward_ms, backward_ms = (metrics.phase_ms.get(phase, 0) for phase in (Phase.FORWARD, Phase.BACKWARD))
    if launching < 0.4 or (has_rewards(run) and forward_ms > 5 * backward_ms):
        return None
    if working_pct is not None and working_pct < _LOW_BUSY_PCT:
        return f"The GPU works for {percent(working_pct)} of a step, and waits for Python for the rest."
    if busy_pct is None or len(timing.gpu_readings(run, GpuSeries.BUSY_PCT)) < MIN_READINGS:
        return None
    activity = "" if sm_pct is None else f", and its SMs are {percent(sm_pct)} active"
    # On WSL utilization can stick at 0.
    if 0 < busy_pct < _LOW_BUSY_PCT * launching:
        return f"The GPU waits for Python: it is busy {percent(busy_pct)} of the time{activity}."
    if sm_pct is not None and 0 < sm_pct < _LOW_SM_PCT * launching:
        return f"The GPU reads {percent(busy_pct)} busy, but its SMs are only {percent(sm_pct)} active."
    return None


def _launching_share(metrics: Metrics) -> float:
    """No kernel is due while a script loads, saves or plays. Some other work, as clipping, has kernels."""
    if not (pct := metrics.time_pct):
        return 1
    return 1 - (pct[Phase.DATA] + pct[Phase.CHECKPOINT] + max(pct[Phase.OTHER] - 25, 0)) / 100


def _working_pct(run: RunData, metrics: Metrics) -> float | None:
    profile = speedups.settled_profile(run)
    return profile.working_pct(metrics.median_step_ms) if profile else None
