"""Noticing that a log's count goes back and stays back, as after a resume or in a second training."""

from gputui.logs.reading import Reading

_LINES_TO_BE_SURE = 3
"""Fewer may be another rank's, which came late, or name an earlier step."""


class Restart:
    def __init__(self) -> None:
        self.step: int | None = None
        """The first at which the count went back."""
        self.has_epochs = False
        self._furthest: tuple[int, int] | None = None
        self._behind: list[tuple[int, tuple[int, int]]] = []
        """The step and the place of each line since the count went back."""

    def note(self, reading: Reading, step: int) -> None:
        self.has_epochs = self.has_epochs or reading.epoch is not None
        place = _place_of(reading)
        if place is None or self.step is not None:
            return
        if self._furthest is None or place >= self._furthest:
            self._furthest, self._behind = place, []
        elif not self._behind or place > self._behind[-1][1]:
            self._behind.append((step, place))
            if len(self._behind) == _LINES_TO_BE_SURE:
                self.step = self._behind[0][0]


def _place_of(reading: Reading) -> tuple[int, int] | None:
    """Its epoch and its count, or None where going back would mean nothing."""
    if reading.from_table and reading.counter is not None:  # Its rows need not be in order.
        return None
    # A count with a total, or on a bar, is most often an epoch's.
    counter = None if reading.total or reading.redrawn else reading.counter
    if reading.whole_epoch is None and counter is None:
        return None
    return reading.whole_epoch or 0, counter or 0
