"""Findings on memory: a leak in VRAM or RAM, and a card that is nearly full or fragmented."""

import numpy as np

from gputui.analysis.metrics import progress, speedups, timing
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.data.series import Floats
from gputui.protocol.series import HostSeries, StepSeries
from gputui.protocol.speedups import SpeedUp
from gputui.units import GB, number, percent

_BLOCKS = 5
_MIN_STEPS = 20
_MIN_GROWTH_SHARE = 0.05
_MIN_VRAM_GROWTH_GB, _MIN_RAM_GROWTH_GB = 0.05, 0.2
_NEARLY_FULL_SHARE = 0.92
_FRAGMENTED_BELOW_SHARE = 0.75
"""Memory is fragmented if torch never used this share of what it reserved."""


def memory_growth(run: RunData, metrics: Metrics) -> Finding | None:
    lead, host, window = run.lead, run.nodes[0].host, timing.timed_window(run)
    steps, used_gb = lead.series[StepSeries.ALLOCATED_GB].thinned(timing.SAMPLE_SIZE)
    timed = speedups.settled_ms(run).lookup(steps)[0]
    rate_gb = _growth_gb_per_step(run, steps[timed], used_gb[timed], _MIN_VRAM_GROWTH_GB)
    if rate_gb and lead.device and lead.device.memory_bytes:
        return _growth("VRAM", rate_gb, run, lead.device.memory_bytes / GB - (metrics.peak_mem_gb or 0))
    if not (host and window):
        return None
    times, heap_bytes = run.nodes[0].series[HostSeries.HEAP_BYTES].thinned(timing.SAMPLE_SIZE)
    during = (times > window[0]) & (times <= window[1])
    steps = np.interp(times[during], *lead.series[StepSeries.TIME].outline()[::-1])
    later = steps > _cache_is_full_at(run)
    if rate_gb := _growth_gb_per_step(run, steps[later], heap_bytes[during][later] / GB, _MIN_RAM_GROWTH_GB):
        return _growth("RAM", rate_gb, run, host.ram_bytes / GB - (metrics.peak_ram_gb or 0))
    return None


def _cache_is_full_at(run: RunData) -> float:
    """`cache_data` takes RAM at an even rate for an epoch, as a leak does."""
    if SpeedUp.CACHE_DATA not in speedups.in_use(run):
        return -1
    epoch = progress.epoch(run)
    return speedups.first_steps(run).get(SpeedUp.CACHE_DATA, 0) + (
        epoch.steps if epoch and epoch.steps else np.inf
    )


def _without_one_off_rises(run: RunData, steps: Floats, used_gb: Floats) -> Floats:
    """A speed-up takes memory for good in the steps that it marks, as when it captures a graph."""
    if not run.lead.facts.speedup_steps:
        return used_gb
    marked = run.lead.series[StepSeries.PROFILED].x
    # RAM is read in the middle of steps.
    marks_begun, marks_ended = (np.searchsorted(marked, at, side="right") for at in (np.ceil(steps), steps))
    rises_gb = np.where(marks_begun[1:] > marks_ended[:-1], np.maximum(np.diff(used_gb), 0), 0)
    rest_gb: Floats = used_gb - np.concatenate([[0], np.cumsum(rises_gb)])
    return rest_gb


def _growth_gb_per_step(run: RunData, steps: Floats, used_gb: Floats, least_gb: float) -> float | None:
    """The growth in GB a step, if the floor rises evenly.

    A cache that fills up levels off; a leak does not.
    """
    if len(steps) < 2 * _BLOCKS or steps[-1] - steps[0] < _MIN_STEPS:
        return None
    edges = np.searchsorted(steps, np.linspace(steps[0], steps[-1], _BLOCKS, endpoint=False))
    if (np.diff(edges) < 1).any():
        return None
    floors = np.minimum.reduceat(_without_one_off_rises(run, steps, used_gb), edges)
    rises, growth_gb = np.diff(floors), floors[-1] - floors[0]
    if growth_gb < max(least_gb, _MIN_GROWTH_SHARE * floors[0]) or rises.min() < 0.4 * rises.mean():
        return None
    return float((floors[-1] - floors[1]) / (steps[edges[-1]] - steps[edges[1]]))


def _growth(what: str, rate_gb: float, run: RunData, free_gb: float) -> Finding:
    full_at = run.lead.steps + max(free_gb, 0) / rate_gb
    return Finding(
        "memory_growth",
        f"{what} grows by {number(1000 * rate_gb)} MB a step, and would run out near step "
        f"{float(f'{full_at:.2g}'):,.0f}.",
        "Unless it levels off, a longer run will die, however well this one goes.",
        "Look for tensors that outlive their step, such as a loss that is kept without .detach().",
    )


def near_oom(run: RunData, metrics: Metrics) -> Finding | None:
    for rank in run.ranks.values():
        peak_gb, reserved = rank.series[StepSeries.PEAK_MEM_GB].last, rank.series[StepSeries.RESERVED_GB].y
        if not (peak_gb and len(reserved) and rank.device and rank.device.memory_bytes):
            continue
        total_gb, reserved_gb = rank.device.memory_bytes / GB, float(reserved.max())
        if peak_gb >= _NEARLY_FULL_SHARE * total_gb:
            return Finding(
                "near_oom",
                f"VRAM peaked at {number(peak_gb)} of {number(total_gb)} GB.",
                "One longer batch, or one more process on the card, will end the run.",
                "Lower the batch size, or use activation checkpointing. `gputui fit` finds the edge.",
            )
        retries = rank.series[StepSeries.ALLOC_RETRIES].last or 0
        is_short_of_room = reserved_gb >= _NEARLY_FULL_SHARE * total_gb or retries > 1
        # The pool of a CUDA graph counts as reserved, and not as used.
        has_graphs = speedups.REPLAYING & speedups.in_use(run)
        if is_short_of_room and not has_graphs and peak_gb < _FRAGMENTED_BELOW_SHARE * reserved_gb:
            return Finding(
                "near_oom",
                f"VRAM is fragmented: torch holds {number(reserved_gb)} of {number(total_gb)} GB, and never "
                f"used more than {percent(100 * peak_gb / reserved_gb)} of that.",
                "To find room torch must empty its cache, which stalls a step and can still fail.",
                "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few shapes.",
            )
    return None
