"""How long a log says that its job is. The total beside a counter may be only one epoch's."""

from gputui.logs.reading import Reading


class StatedLength:
    def __init__(self) -> None:
        self.stated_steps: int | None = None
        """A total that is known to be the whole job's."""
        self._epochs: int | None = None
        self._first_epoch: int | None = None
        self._last = Reading()
        """The last reading with a counter and a total."""
        self._has_epochs = False
        self._starts_again: bool | None = None
        """Whether the counter starts again with each epoch. None until that has shown."""
        self._is_constant = True

    def note_epoch(self, at: int, total: int) -> None:
        self._epochs, self._has_epochs = total, True
        if self._first_epoch is None:
            self._first_epoch = at

    def note(self, reading: Reading) -> None:
        """Takes a line that stands for a step."""
        self._has_epochs = self._has_epochs or reading.epoch is not None
        if reading.counter is None or not reading.total:
            return
        if reading.is_the_jobs_total:
            self.stated_steps = reading.total
        last, self._last = self._last, reading
        if last.counter is None:
            return
        self._is_constant = self._is_constant and last.total == reading.total
        is_a_new_epoch = last.whole_epoch != reading.whole_epoch
        if reading.counter < last.counter or (reading.counter == last.counter and is_a_new_epoch):
            self._starts_again = True
        elif is_a_new_epoch and self._starts_again is None:
            self._starts_again = False

    @property
    def epochs(self) -> int | None:
        """A log that starts at "epoch 0/9" may have 9 epochs or 10, so it gives none."""
        return self._epochs if self._first_epoch else None

    @property
    def steps_per_epoch(self) -> int | None:
        is_an_epochs_bar = self._starts_again is None and self._has_epochs and self._last.redrawn
        is_known = (self._starts_again or is_an_epochs_bar) and self._is_constant
        return self._last.total if is_known and not self.stated_steps else None

    @property
    def steps(self) -> int | None:
        if self.stated_steps:
            return self.stated_steps if 0 < self.stated_steps < 2**53 else None
        if self.steps_per_epoch:
            # A log that starts in a later epoch counts its steps from there.
            steps = self.steps_per_epoch * (self.epochs or 0)
            return steps if self._first_epoch == 1 and 0 < steps < 2**53 else None
        is_the_jobs = self._starts_again is False or (self._starts_again is None and not self._has_epochs)
        return self._last.total if is_the_jobs and self._is_constant else None
