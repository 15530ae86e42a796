"""What all records have in common."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

MOST_RANKS = 2**17
_Index = Annotated[int, Meta(ge=0, lt=MOST_RANKS)]


class Record(msgspec.Struct, tag_field="type", tag=str.lower, kw_only=True, omit_defaults=True):
    t: Annotated[float, Meta(ge=0, le=1e11)]
    """Unix time."""


class RankRecord(Record, kw_only=True):
    """A record that a training process sends."""

    rank: _Index = 0


class NodeRecord(Record, kw_only=True):
    """A record that a recorder writes."""

    node: _Index = 0


def with_optional_fields(base: type[Record], types: Mapping[str, Any]) -> Any:
    """A base class with a field for each name that gputui.protocol declares."""
    fields = [(name, kind | None, None) for name, kind in types.items()]
    return msgspec.defstruct("Fields", fields, bases=(base,), kw_only=True)
