"""The series that a script names itself, and how they are kept apart from gputui's own.

Both kinds travel as the columns of one record. A column is gputui's only if the record's source sends a
series of that name. Where a script uses such a name too, its column is stored as `logged_NAME`.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NewType, Union

from gputui.protocol.series import Role, Source, StepSeries

LoggedName = NewType("LoggedName", str)
"""The stored name of a series that is not declared: a script's own, or one part of a loss."""

SeriesName = Union[StepSeries, LoggedName]

UNCOUNTED_LOSS = LoggedName("a backpropagated loss")
"""Stands for a value that is no part of a step's loss. It has no column, and is only checked for NaN."""

_DECLARED = {str(series): series for series in StepSeries}
_FIRST_CSV_COLUMN = "step"

_LOSS = re.compile(r"loss(?!y|less|ar)")
_SETTING_OF_THE_LOSS = re.compile(r"\bloss (scale|scaler|weight|coef|coeff|patience|threshold)\b")
_BESIDE_THE_LOSSES = re.compile(r"/(\w+_)?(variance|clip_?frac\w*|ratio|norm|values|alpha|lr)$")
"""A tracker's group of losses may hold other figures too, as in losses/explained_variance."""
_RECORD_WORDS = {"min", "max", "lowest", "highest", "worst", "prev", "previous", "last", "old"}
_PLAIN_WORDS = {
    "loss",
    "train",
    "training",
    "val",
    "valid",
    "validation",
    "eval",
    "test",
    "epoch",
    "so",
    "far",
}


def declared(name: str, source: Source) -> StepSeries | None:
    """The series that a column of this name is in a record from `source`, or None if it is a script's."""
    series = _DECLARED.get(name)
    return series if series and series.sources & (source | Source.SCRIPT) else None


@lru_cache(maxsize=1024)
def stored_name(name: str, source: Source) -> SeriesName:
    """The column for a value that the user's code has named, in records from `source`."""
    series = declared(name, source)
    if name == _FIRST_CSV_COLUMN or (series and series.sources & source):
        return prefixed(name)
    return series or LoggedName(name)


def prefixed(name: str) -> LoggedName:
    return LoggedName(f"logged_{name}")


def optimizer_loss(number: int) -> LoggedName:
    """The column for the loss of one of several optimizers that take turns. They count from 1."""
    return LoggedName(f"loss_{number}")


def words_of(name: str) -> list[str]:
    """The words of a name in lower case, whether it is written with spaces, underscores or capitals."""
    return re.findall(r"[a-z0-9@]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())


@lru_cache(maxsize=1024)
def is_loss(name: str) -> bool:
    """Whether a series holds values of a loss. A setting such as loss_scale does not."""
    if series := _DECLARED.get(name):
        return series.role is Role.LOSS
    if _BESIDE_THE_LOSSES.search(name) and "loss" not in name.rpartition("/")[2].lower():
        return False
    phrase = " ".join(words_of(name))
    return _LOSS.search(phrase) is not None and not _SETTING_OF_THE_LOSS.search(phrase)


@lru_cache(maxsize=1024)
def is_record_so_far(name: str) -> bool:
    """Whether a loss is one that the script remembers, and starts at inf: best_loss, but not min_snr_loss."""
    words = set(words_of(re.sub("(?i)loss", " loss ", name)))
    telling = words - _PLAIN_WORDS
    return "best" in words or (bool(telling) and telling <= _RECORD_WORDS)


def must_be_finite(name: str) -> bool:
    """Whether any NaN or inf in a series fails the run."""
    return is_loss(name) and not is_record_so_far(name)
