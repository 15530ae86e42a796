"""Energy use and throttling, from NVML's readings. Both are the whole card's, whoever else was on it."""

from typing import NamedTuple

import numpy as np

from gputui.data.parts import Card
from gputui.data.run import RunData
from gputui.hardware.specs import SLOWDOWNS, slowdown_reasons
from gputui.protocol.series import GpuSeries

_SHORTEST_S = 0.5
"""The shortest window that gets a figure. NVML's counter moves about ten times a second."""
SUSTAINED_S = 5.0
SUSTAINED_SHARE = 0.5
MIN_SAMPLES = 3


class Energy(NamedTuple):
    joules: float
    estimated: bool
    """Whether it comes from power readings, because the card has no energy counter."""


def energy_used(run: RunData, window: tuple[float, float] | None) -> Energy | None:
    if window is None or not run.used_cards or window[1] - window[0] < _SHORTEST_S:
        return None
    parts = [part for card in run.used_cards if (part := _energy_of_card(card, *window))]
    if len(parts) < len(run.used_cards):
        return None
    return Energy(sum(part.joules for part in parts), any(part.estimated for part in parts))


def _energy_of_card(card: Card, start: float, end: float) -> Energy | None:
    """One card's energy: its mean power between the readings in the window, times the window's length."""
    times, joules = card.series[GpuSeries.ENERGY_J].between(start, end)
    if len(times) > 2 and joules[-1] > joules[0]:
        return Energy(float((joules[-1] - joules[0]) / (times[-1] - times[0]) * (end - start)), False)
    times, watts = card.series[GpuSeries.POWER_W].between(start, end)
    if len(times) > 2:
        return Energy(
            float(np.average((watts[1:] + watts[:-1]) / 2, weights=np.diff(times)) * (end - start)), True
        )
    return None


def sustained_slowdowns(card: Card, window: tuple[float, float]) -> list[str] | None:
    """The slowdowns that held for half of a window or for 5 s on end. None if there are too few samples."""
    times, masks = card.series[GpuSeries.CLOCK_EVENTS].between(*window)
    if len(masks) < MIN_SAMPLES:
        return None
    bits = masks.astype(np.int64)
    slowed = (bits & sum(SLOWDOWNS)) != 0
    edges = np.flatnonzero(np.diff(np.concatenate([[False], slowed, [False]])))
    starts, ends = edges[::2], edges[1::2]
    longest_s = (times[ends - 1] - times[starts])[ends - starts >= MIN_SAMPLES].max(initial=0)
    if slowed.mean() < SUSTAINED_SHARE and longest_s < SUSTAINED_S:
        return []
    return slowdown_reasons(float(np.bitwise_or.reduce(bits)))
