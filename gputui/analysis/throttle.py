"""What NVML's clock event bits mean for training."""

import numpy as np

from gputui.runs.run import Card

POWER_CAP = 0x4
SLOWDOWNS = {
    0x8: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
SUSTAINED_S = 5.0
SUSTAINED_SHARE = 0.5
MIN_SAMPLES = 3


def reasons(mask: float | None) -> list[str]:
    """The harmful reasons in a mask. The power cap is not one: a busy card is meant to reach it."""
    return [name for bit, name in SLOWDOWNS.items() if int(mask or 0) & bit]


def sustained(card: Card, window: tuple[float, float]) -> list[str] | None:
    """The slowdowns that held for half of a window or for 5 s on end. None if there are too few samples."""
    times, masks = card.series["clock_events"].between(*window)
    if len(masks) < MIN_SAMPLES:
        return None
    bits = masks.astype(np.int64)
    slowed = (bits & sum(SLOWDOWNS)) != 0
    edges = np.flatnonzero(np.diff(np.concatenate([[False], slowed, [False]])))
    longest_s = (times[edges[1::2] - 1] - times[edges[::2]]).max(initial=0)
    if slowed.mean() < SUSTAINED_SHARE and longest_s < SUSTAINED_S:
        return []
    return reasons(float(np.bitwise_or.reduce(bits)))
