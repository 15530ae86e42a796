"""Axes with round ticks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gputui.data.series import Floats
from gputui.units import clock

LARGEST = 1e300
SMALLEST = 1e-300
_TIME_STEPS_S = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    """The edges of the canvas, as powers of ten on a log axis."""
    ticks: list[tuple[float, str]]
    log: bool = False

    def scale(self, values: Floats) -> Floats:
        """Maps values to 0..1. One that has no place on the axis becomes NaN."""
        with np.errstate(all="ignore"):
            placed = np.log10(values) if self.log else values
            scaled: Floats = np.clip((placed - self.low) / (self.high - self.low), 1e-6, 1 - 1e-6)
        return np.where(np.isfinite(placed), scaled, np.nan)

    def cell(self, value: float, cells: int) -> int | None:
        share = float(self.scale(np.array([value]))[0])
        return None if math.isnan(share) else int(share * cells)


def spanning(values: Floats, rows: int, *, log: bool, include: tuple[float, ...]) -> Axis:
    """The y axis for these values. A linear one also reaches those in `include`."""
    values = np.clip(values[np.isfinite(values)], -LARGEST, LARGEST)
    if log and (positive := values[values > 0]).size:
        return logarithmic(float(positive.min()), float(positive.max()), rows)
    values = np.concatenate([values, include or ([] if values.size else [0])])
    return vertical(float(values.min()), float(values.max()), rows)


def vertical(low: float, high: float, rows: int) -> Axis:
    """A linear y axis. Its ticks lie in the middle of evenly spaced rows, and the data fill most rows."""
    if high - low < max(abs(high) * 1e-9, SMALLEST):
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = (low - margin if low else 0), high + margin
    candidates = []
    for step in _round_steps((high - low) / max(rows, 2), (high - low) * 2):
        base = math.floor(low / step + 1e-9) * step
        spacing = math.floor((rows - 0.6) / ((high - base) / step))
        if 0 < spacing < rows:
            filled = (high - low) / step * spacing / rows
            crowding = abs(spacing - min(4, max(2, rows / 4)))
            if spacing == 1:
                crowding += 20  # A tick on every row is the last resort.
            candidates.append((filled - 0.05 * crowding, step, base, spacing))
    if not candidates:
        return Axis(low, high, [])
    _, step, base, spacing = max(candidates)
    per_row = step / spacing
    values = [base + step * index for index in range((rows - 1) // spacing + 1)]
    return Axis(base - per_row / 2, base + per_row * (rows - 0.5), _labelled(values, step))


def logarithmic(low: float, high: float, rows: int) -> Axis:
    bottom, top = math.log10(max(low, SMALLEST)), math.log10(max(high, SMALLEST))
    middle, half = (bottom + top) / 2, max((top - bottom) / 2, 0.02) * rows / max(rows - 1, 1)
    bottom, top = max(middle - half, -305), min(middle + half, 305)
    per_decade = rows / (top - bottom)
    if top - bottom < 1:
        step = next(_round_steps((10**top - 10**bottom) / max(rows / 2, 2), math.inf))
        return Axis(bottom, top, _labelled(_multiples(step, 10**bottom, 10**top), step), log=True)
    stride = math.ceil(2 / per_decade) if per_decade < 1.5 else 1
    decades = [power for power in range(math.floor(bottom), math.ceil(top)) if power % stride == 0]
    leads = (1, 2, 5) if per_decade >= 6 else (1, 3) if per_decade >= 3.5 else (1,)
    values = [lead * 10.0**power for power in decades for lead in leads]
    ticks = [(value, _label(value, value)) for value in values if bottom <= math.log10(value) <= top]
    return Axis(bottom, top, ticks, log=True)


def horizontal(low: float, high: float, columns: int, *, seconds: bool) -> Axis:
    high = max(high, low + (0.5 if seconds else 1), low + abs(low) * 1e-9)
    least = (high - low) / max(columns // 8, 2)
    if seconds and least > 10:
        step = next((size_s for size_s in _TIME_STEPS_S if size_s >= least), math.ceil(least / 86400) * 86400)
        return Axis(low, high, [(value, clock(value)) for value in _multiples(step, max(low, 0), high)])
    size = next(_round_steps(least if seconds else max(least, 1), math.inf))
    ticks = _labelled(_multiples(size, max(low, 0) if seconds else low, high), size)
    return Axis(low, high, [(value, f"{label}s" if seconds else label) for value, label in ticks])


def _round_steps(least: float, most: float) -> Iterator[float]:
    for power in range(math.floor(math.log10(least)), 305):
        for lead in (1, 2, 5):
            if least <= (step := lead * 10.0**power) <= most:
                yield step
        if 10.0**power > most:
            return


def _multiples(step: float, low: float, high: float) -> list[float]:
    return [step * index for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def _labelled(values: list[float], step: float) -> list[tuple[float, str]]:
    return [(value, _label(value, step)) for value in values]


def _label(value: float, step: float) -> str:
    if abs(value) < step / 2:
        return "0"
    power = math.floor(math.log10(step) + 1e-9)
    if not -4 < power < 9 or abs(value) >= 1e10:
        digits = max(math.floor(math.log10(abs(value)) + 1e-9) - power, 0)
        mantissa, exponent = f"{value:.{digits}e}".split("e")
        return f"{mantissa}e{int(exponent)}"
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size and step >= size / (10 if size > 1e3 else 1):
            return f"{value / size:.10g}{suffix}"
    return f"{value:.{max(-power, 0)}f}"
