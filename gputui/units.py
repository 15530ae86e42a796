"""Formats numbers, durations and lists for people. An unknown value is a dash, never 0."""

import math
import signal

GB = 1e9
UNKNOWN = "–"


def number(value: float | None, digits: int = 3) -> str:
    """Writes about `digits` significant digits, with an exponent only for the very large and very small."""
    if value is None:
        return UNKNOWN
    if value == 0 or not math.isfinite(value):
        return f"{abs(value) if value == 0 else value:g}"
    scientific = f"{value:.{digits - 1}e}"
    mantissa, exponent = scientific.split("e")
    if not -4 < int(exponent) < 9:
        return f"{mantissa}e{int(exponent)}"
    return f"{value:,.{max(0, digits - 1 - int(exponent))}f}"


def quantity(value: float | None, unit: str) -> str:
    if value is None:
        return UNKNOWN
    if unit == "%" and 0 < value < 0.001:
        return "<0.001%"
    return f"{number(value)}{unit if unit in ('', '%') else ' ' + unit}"


def percent(value: float) -> str:
    """Writes a whole percentage. One just below 100 is never rounded up to it."""
    if not math.isfinite(value):
        return UNKNOWN
    return (
        f"{min(value, 99.9):.1f}%"
        if 99.5 <= value < 100
        else f"{number(value) if value > 1e6 else round(value)}%"
    )


def count(value: float | None) -> str:
    """Writes a large number briefly: 494,032,768 as 494M."""
    if value is None:
        return UNKNOWN
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * 0.9995:
            return f"{number(value / size)}{suffix}"
    return f"{value:.3g}"


def milliseconds(value_ms: float | None) -> str:
    if value_ms is not None and value_ms >= 999.5:
        return quantity(value_ms / 1000, "s")
    return quantity(value_ms, "ms")


def clock(seconds: float) -> str:
    """Writes a duration as 0:07, 12:30 or 3:04:05."""
    minutes, second = divmod(round(max(seconds, 0)), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def age(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}"
    return "now"


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def in_words(parts: list[str]) -> str:
    """Joins parts as in "a, b and c"."""
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def card_name(name: str) -> str:
    return name.removeprefix("NVIDIA ").removeprefix("GeForce ")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"Signal {number}"
