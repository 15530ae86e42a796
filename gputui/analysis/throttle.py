"""Whether a card was held back for long enough to matter."""

import numpy as np

from gputui.data.parts import Card
from gputui.hardware.slowdowns import SLOWDOWNS, reasons
from gputui.protocol.series import GpuSeries

SUSTAINED_S = 5.0
SUSTAINED_SHARE = 0.5
MIN_SAMPLES = 3


def sustained(card: Card, window: tuple[float, float]) -> list[str] | None:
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
    return reasons(float(np.bitwise_or.reduce(bits)))
