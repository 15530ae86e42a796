"""The records of what a script logs and prints."""

from typing import Annotated

from msgspec import Meta

from gputui.events.base import RankRecord

_Step = Annotated[int, Meta(ge=0, le=2**53)]


class Logged(RankRecord, kw_only=True):
    """Values that a script gave to one Reporter, in order. Step 0 is before the first step."""

    by: str
    values: dict[str, list[tuple[_Step, float]]]
    """By name, each with its step. One step may have several."""


class Printed(RankRecord, kw_only=True):
    """Lines that a training process has printed, each with its step. Only their numbers are stored."""

    lines: list[tuple[_Step, str]]
    began_after: _Step = 0
    """The step after which this process began to train."""
