"""Telling token ids from other ids, such as a recommender's, a class label or a position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Lookup(NamedTuple):
    """Ids that were looked up in an embedding."""

    table: int
    """The id of its weight."""
    entries: int
    width: int
    shape: tuple[int, ...]

    @property
    def ids(self) -> int:
        return math.prod(self.shape)


@dataclass
class Signs:
    """What a model does with the things that it has looked up."""

    mixes_positions: bool = False
    """Whether it has attention, a recurrent layer or a convolution in one dimension."""
    classes: set[int] = field(default_factory=set)
    """The sizes of what it takes a log-softmax over."""
    product_rows: set[int] = field(default_factory=set)
    means: set[tuple[int, ...]] = field(default_factory=set)
    """The shapes of its averages."""

    def include(self, other: Signs) -> None:
        self.mixes_positions |= other.mixes_positions
        self.classes |= other.classes
        self.product_rows |= other.product_rows
        self.means |= other.means


def token_lookup(lookups: Sequence[Lookup], signs: Signs) -> Lookup | None:
    """The first lookup of tokens, if any is one. Positions and token types come beside it, or after it."""
    sequences = [one for one in lookups if len(one.shape) >= 2 and one.shape[-1] > 1]
    # A vision model looks up all of its positions, once for the whole batch.
    sequences = [one for one in sequences if one.shape != (1, one.entries)]
    if not sequences:
        return None
    widest = max(one.width for one in sequences)
    sequences = [one for one in sequences if one.width == widest]
    first = next((one for one in sequences if one.shape[0] > 1), sequences[0])
    if signs.mixes_positions or any(one.entries in signs.classes for one in sequences):
        return first
    is_alone = len({one.table for one in lookups}) == 1
    is_averaged = (first.shape[0], first.width) in signs.means
    return first if is_alone and (first.ids in signs.product_rows or is_averaged) else None
