"""What one line or row says."""

import math
from dataclasses import dataclass, field

from gputui.recorder.logs.fields import Meaning

_MS = {"ms": 1.0, "s": 1000.0, "us": 0.001, "µs": 0.001}


@dataclass
class Reading:
    values: dict[str, float] = field(default_factory=dict)
    counter: int | None = None
    """As printed. It may start again with each epoch."""
    total: int | None = None
    epoch: float | None = None
    weak_loss: float | None = None
    """An average, an estimate or one part: the training loss only in a log that has no better one."""
    redrawn: bool = False
    """A progress bar, which repeats its last values."""
    spread: bool = False
    """One of Hugging Face's dicts, whose step only the progress bar knows."""
    absolute: bool = False
    """From a table, whose rows need not be in order."""


def from_fields(fields: list[tuple[Meaning, float, str]], *, validation: bool = False) -> Reading:
    """Each field has a meaning, a value and a unit. `validation` says that the whole line is about that."""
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
            _put(values, meaning._replace(name="val_loss"), value)
        elif role == "average":
            reading.weak_loss = value
        elif role in ("step_time", "time", "data_time"):
            # A bare "time: 12.3" may as well be the total so far. Beside a data time it is a step's.
            sure = role != "time" or unit == "ms" or has_data_time
            if sure and not validation and 0 <= value < math.inf:
                values.setdefault(meaning.name, value * _MS.get(unit, 1000.0))
        elif meaning.name and not (validation and role != "val_loss" and "val" not in meaning.name):
            _put(values, meaning, value)
            if (
                role == "part"
                and reading.weak_loss is None
                and not meaning.name.startswith(("val", "eval", "test"))
            ):
                reading.weak_loss = value
    return reading


def _put(values: dict[str, float], meaning: Meaning, value: float) -> None:
    """The first of a name is kept, but a second loss must not be lost: it may be the NaN."""
    name = meaning.name if meaning.name not in values else meaning.alias
    if name and (name not in values or not math.isfinite(value)):
        values[name] = value
