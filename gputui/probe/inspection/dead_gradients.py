"""Following gradients that have turned exactly 0, to tell whether they ever come back."""

from __future__ import annotations


class DeadGradients:
    """A sample that finds none starts a stretch, in which every update is looked at."""

    def __init__(self) -> None:
        self.longest_pause = 0
        """The steps of the longest stretch that has ended."""
        self._were_alive = False
        self._first_step: int | None = None
        self._last_step = 0

    @property
    def is_following(self) -> bool:
        return self._were_alive and self._first_step is not None

    @property
    def steps(self) -> int:
        """Those of the stretch under way, if there were gradients before it."""
        return self._last_step - self._first_step + 1 if self._were_alive and self._first_step else 0

    def note(self, step: int, *, are_alive: bool) -> None:
        if are_alive:
            self.longest_pause = max(self.longest_pause, step - (self._first_step or step))
            self._were_alive, self._first_step = True, None
        else:
            self._first_step, self._last_step = self._first_step or step, step
