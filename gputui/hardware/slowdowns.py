"""What NVML's clock event bits mean for training."""

POWER_CAP = 0x4
SLOWDOWNS = {
    0x8: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


def reasons(mask: float | None) -> list[str]:
    """The harmful reasons in a mask. The power cap is not one: a busy card is meant to reach it."""
    return [name for bit, name in SLOWDOWNS.items() if int(mask or 0) & bit]
