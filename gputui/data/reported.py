"""The metrics that a script gave to libraries or printed, as they came."""

from typing import NamedTuple

from gputui import events
from gputui.data.series import Series

_BETWEEN_VALUES = 2.0**-20
"""Several values in one step, such as the rewards of a rollout's episodes, lie this far apart."""


class Key(NamedTuple):
    rank: int
    by: str
    name: str


class Reported(dict[Key, Series]):
    def add(self, record: events.Logged) -> None:
        for name, points in record.values.items():
            key = Key(record.rank, record.by, name)
            if key not in self:
                self[key] = Series()
            series = self[key]
            x = series.span[1] if len(series) else -1.0
            places = []
            for step, _ in points:
                x = x + _BETWEEN_VALUES if step <= x < step + 1 else step
                places.append(x)
            series.extend(places, [value for _, value in points])
