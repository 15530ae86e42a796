"""What one line or row says."""

import math
from dataclasses import dataclass, field

from gputui.logs.fields import Meaning
from gputui.protocol.logged import SeriesName
from gputui.protocol.series import StepSeries

_MS = {"ms": 1.0, "s": 1000.0, "us": 0.001, "µs": 0.001}


@dataclass
class Reading:
    values: dict[SeriesName, float] = field(default_factory=dict)
    counter: int | None = None
    """The step as printed. It may start again with each epoch."""
    total: int | None = None
    epoch: float | None = None
    weak_loss: float | None = None
    """An average, an estimate or one part: the training loss only in a log that has no better one."""
    redrawn: bool = False
    """Whether it is from a progress bar, which repeats its last values."""
    awaits_count: bool = False
    """Whether it is one of Hugging Face's dicts, whose step only the progress bar knows."""
    from_table: bool = False
    """A table's rows need not be in order."""


def from_fields(fields: list[tuple[Meaning, float, str]], *, validation: bool = False) -> Reading:
    """Makes a reading of a line's fields, each a meaning, a value and a unit.

    `validation` says that the whole line is about a validation pass.
    """
    reading = Reading()
    values = reading.values
    has_data_time = any(meaning.role == "data_time" for meaning, _, _ in fields)
    for meaning, value, unit in fields:
        role, unit = meaning.role, unit or meaning.unit
        if role == "counter" and 0 <= value < 2**53 and value.is_integer():
            reading.counter = int(value) if reading.counter is None else max(reading.counter, int(value))
        elif role == "epoch" and math.isfinite(value):
            reading.epoch = value
        elif role in ("loss", "average") and validation and not meaning.says_train:
            _put(values, meaning._replace(name=StepSeries.VAL_LOSS), value)
        elif role == "average":
            reading.weak_loss = value
        elif role in ("step_time", "time", "data_time"):
            # A bare "time: 12.3" may as well be the total so far. Beside a data time it is a step's.
            sure = role != "time" or unit == "ms" or has_data_time
            if meaning.name and sure and not validation and 0 <= value < math.inf:
                values.setdefault(meaning.name, value * _MS.get(unit, 1000.0))
        elif meaning.name and not (validation and role != "val_loss" and "val" not in meaning.name):
            _put(values, meaning, value)
            is_training = not meaning.name.startswith(("val", "eval", "test"))
            if role == "part" and is_training and reading.weak_loss is None:
                reading.weak_loss = value
    return reading


def _put(values: dict[SeriesName, float], meaning: Meaning, value: float) -> None:
    """Adds a value. A second loss of the same name goes under its alias, as it may be the NaN."""
    name = meaning.name if meaning.name not in values else meaning.alias
    if name and (name not in values or not math.isfinite(value)):
        values[name] = value
