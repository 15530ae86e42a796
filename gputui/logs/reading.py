"""What one line or row says."""

import math
from dataclasses import dataclass, field

from gputui.logs.fields import Meaning, in_validation, is_of_validation, is_plain_loss
from gputui.protocol.logged import LoggedName, SeriesName
from gputui.protocol.series import StepSeries

AVERAGE_LOSS = LoggedName("average_loss")
TEST_LOSS = LoggedName("test_loss")
_MS = {"ms": 1.0, "s": 1000.0, "us": 0.001, "µs": 0.001}

Field = tuple[Meaning, float, str]
"""A number's meaning, its value and its unit."""


@dataclass
class Reading:
    values: dict[SeriesName, float] = field(default_factory=dict)
    counter: int | None = None
    """The step as printed. It may start again with each epoch."""
    total: int | None = None
    is_the_jobs_total: bool = False
    """Whether `total` is known not to be only an epoch's."""
    epoch: float | None = None
    elapsed_s: float | None = None
    """The time since training began."""
    stand_ins: dict[SeriesName, float] = field(default_factory=dict)
    """An average or an estimate, and the named losses: what may be the loss where none is plain."""
    has_metric: bool = False
    """Whether it is worth keeping even with no loss."""
    is_test: bool = False
    """Whether its validation loss is called a test's."""
    redrawn: bool = False
    """Whether it is from a progress bar, which repeats its last values."""
    is_running_mean: bool = False
    """Whether it is from Keras' bar, whose values are all new, as means of the epoch so far."""
    awaits_count: bool = False
    """Whether it is one of Hugging Face's dicts, whose step only the progress bar knows."""
    from_table: bool = False
    """A table's rows need not be in order."""
    by_pattern: bool = False

    @property
    def weak_loss(self) -> float | None:
        """The first of the stand-ins."""
        return next(iter(self.stand_ins.values()), None)

    @property
    def has_a_place(self) -> bool:
        """Whether something shows that it is a result, and no setting."""
        return self.counter is not None or self.epoch is not None or self.from_table or self.by_pattern

    @property
    def whole_epoch(self) -> int | None:
        return None if self.epoch is None else math.floor(self.epoch)

    def take_as_average(self, value: float | None) -> None:
        if value is not None and math.isfinite(self.stand_ins.get(AVERAGE_LOSS, 0)):
            self.stand_ins[AVERAGE_LOSS] = value


def from_fields(fields: list[Field], *, validation: bool = False) -> Reading:
    """Makes a reading of a line's fields. `validation` says that the line is about a validation pass."""
    if validation:
        fields = [(in_validation(means, "val"), value, unit) for means, value, unit in fields]
    reading, episode = Reading(), None
    has_data_time = any(means.role == "data_time" for means, _, _ in fields)
    for means, value, unit in _with_one_loss(fields):
        role, unit = means.role, unit or means.unit
        if role in ("counter", "episode") and 0 <= value < 2**53 and value.is_integer():
            if role == "episode":
                episode = int(value)
            else:
                reading.counter = max(reading.counter or 0, int(value))
        elif role == "epoch" and math.isfinite(value):
            reading.epoch = value
        elif role == "average":
            reading.take_as_average(value)
        elif role in ("step_time", "time", "data_time"):
            # A bare "time: 12.3" may as well be the total so far. Beside a data time it is a step's.
            sure = role != "time" or unit == "ms" or has_data_time
            if means.name and sure and not validation and 0 <= value < math.inf:
                reading.values.setdefault(means.name, value * _MS.get(unit, 1000.0))
        elif means.name and (not validation or means.says_train or is_of_validation(means.name)):
            _put(reading, means, means.name, value)
    if reading.counter is None:
        reading.counter = episode
    return reading


def _with_one_loss(fields: list[Field]) -> list[Field]:
    """Where a line has "mask loss 0.7, edge loss 1.9", neither is the loss. A plain one beside them is."""
    losses = [means for means, _, _ in fields if means.role == "loss"]
    if len({means.alias for means in losses}) < 2:
        return fields
    # A language model's own loss is the loss only where there is no total.
    whole = min(filter(is_plain_loss, losses), key=lambda means: "lm_" in (means.alias or ""), default=None)

    def as_a_part(means: Meaning) -> Meaning:
        is_another = means.role == "loss" and means != whole and means.alias is not StepSeries.LOSS
        return Meaning("part", means.alias) if is_another else means

    return [(as_a_part(means), value, unit) for means, value, unit in fields]


def _put(reading: Reading, means: Meaning, name: SeriesName, value: float) -> None:
    """Adds a value. A second loss of the same name goes under its alias, as it may be the NaN."""
    values = reading.values
    if means.role == "val_loss":
        if name not in values:
            reading.is_test = means.is_test
        elif means.is_test and not reading.is_test:
            name = TEST_LOSS
        elif reading.is_test and not means.is_test:
            values[TEST_LOSS], reading.is_test = values.pop(name), False
    if name in values and means.alias:
        name = means.alias
    if name not in values or not math.isfinite(value):
        values[name] = value
    if means.role == "part" and not is_of_validation(name):
        reading.stand_ins[name] = values[name]
    reading.has_metric = reading.has_metric or means.role == "metric"
