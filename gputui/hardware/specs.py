"""Fixed facts about NVIDIA's cards: their rated speeds, and what NVML's clock event bits mean."""

import re
from typing import NamedTuple

POWER_CAP = 0x4
SLOWDOWNS = {
    0x8: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


class Rating(NamedTuple):
    tflops: float
    """The rated speed of dense bf16 products."""
    gb_per_s: float


# A card's name must hold exactly these words, beside those that say nothing about its speed.
_RATINGS = {
    "B200": Rating(2250, 8000),
    "H200": Rating(989, 4800),
    "H100 80GB HBM3": Rating(989, 3350),
    "H100 NVL": Rating(835, 3900),
    "H100 PCIE": Rating(756, 2000),
    "A100 SXM4 80GB": Rating(312, 2039),
    "A100 SXM4 40GB": Rating(312, 1555),
    "A100 80GB PCIE": Rating(312, 1935),
    "A100 PCIE 40GB": Rating(312, 1555),
    "L40S": Rating(362, 864),
    "L4": Rating(121, 300),
    "A40": Rating(149.7, 696),
    "A10": Rating(125, 600),
    "RTX 5090": Rating(209.5, 1792),
    "RTX 4090": Rating(165.2, 1008),
    "RTX 3090": Rating(71, 936),
}
_BRANDS = {"NVIDIA", "GEFORCE", "TESLA"}


def rating(name: str) -> Rating | None:
    """From NVIDIA's data sheets. A card that is not listed gets none, never a guess."""
    words = set(re.findall(r"\w+", name.upper())) - _BRANDS
    return next((rated for key, rated in _RATINGS.items() if set(key.split()) == words), None)


def slowdown_reasons(mask: float | None) -> list[str]:
    """The harmful reasons in a mask. The power cap is not one: a busy card is meant to reach it."""
    return [name for bit, name in SLOWDOWNS.items() if int(mask or 0) & bit]
