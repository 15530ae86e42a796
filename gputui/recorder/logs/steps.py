"""Placing readings on a step axis that only goes up, whatever the log's own counter does."""

import math

from gputui.recorder.logs.reading import Reading

_WEAK_BEFORE_USE = 3
_MAX_SERIES = 32


class StepAxis:
    def __init__(self) -> None:
        self.step = 0
        self.found = False
        """Whether there has been a loss or a step time."""
        self._rows: dict[int, dict[str, float]] = {}
        self._names: set[str] = set()
        self._last = Reading()
        self._first_counter: int | None = None
        self._offset = 0
        self._current: dict[str, float] = {}
        self._shown: dict[str, float] = {}
        self._strong = False
        self._weak: list[Reading] | None = []
        """Held back until it is clear that no better loss comes. None once they are in use."""
        self._spread: list[Reading] = []

    def add(self, reading: Reading) -> None:
        values = reading.values
        if reading.spread:
            self._spread.append(reading)
            return
        if "loss" in values:
            self._strong, self._weak = True, []
        elif reading.weak_loss is not None and not self._strong:
            self._add_weak(reading)
            return
        self._place(reading)

    def spread_to(self, count: int | None, step_ms: float | None) -> None:
        """Buffered dicts all arrive at one count of the bar, and lie evenly between it and the last step."""
        readings, self._spread, start = self._spread, [], self.step
        losses, seen = sum("loss" in reading.values for reading in readings), 0
        for reading in readings:
            reading.spread, reading.epoch = False, None
            if "loss" in reading.values:
                seen += 1
                reading.counter = max(round(start + ((count or 0) - start) * seen / losses), start + seen)
                if step_ms and seen == losses:
                    reading.values["step_ms"] = step_ms
            self.add(reading)

    def finish(self) -> None:
        if self._weak and any(r.counter is not None or r.epoch is not None for r in self._weak):
            self._use_weak()

    def take(self) -> dict[int, dict[str, float]]:
        rows, self._rows = self._rows, {}
        return rows

    def _add_weak(self, reading: Reading) -> None:
        if self._weak is None:
            self._place(_promoted(reading))
            return
        self._weak.append(reading)
        if "val_loss" in reading.values and len(self._weak) == 1:
            self._store(self.step or 1, {"val_loss": reading.values["val_loss"]})
        if len(self._weak) >= _WEAK_BEFORE_USE:
            self._use_weak()

    def _use_weak(self) -> None:
        readings, self._weak = self._weak or [], None
        for reading in readings:
            self._place(_promoted(reading))

    def _place(self, reading: Reading) -> None:
        values = reading.values
        if reading.weak_loss is not None and "loss" not in values and not math.isfinite(reading.weak_loss):
            values["average_loss"] = reading.weak_loss
        if reading.redrawn:
            # A bar goes on showing its last values, into the next epoch too.
            fresh = {name for name, value in values.items() if repr(self._shown.get(name)) != repr(value)}
            self._shown |= values
            stale = "loss" not in fresh
            values = {n: v for n, v in values.items() if n in fresh or not (stale or n.startswith("val"))}
            if stale:
                values.pop("step_ms", None)
        counted = reading.counter is not None
        if "loss" in values and not counted and self._first_counter is not None:
            # Among lines that count their steps, one that does not is a summary.
            values = {("average_loss" if name == "loss" else name): value for name, value in values.items()}
        if "loss" in values or ("step_ms" in values and counted):
            self.found = True
            self._advance(reading)
            if counted and reading.counter != self.step:
                values = values | {"printed_step": float(reading.counter or 0)}
            if not reading.redrawn:
                # Of several ranks that print one step, the first is kept, unless another has a NaN.
                values = {n: v for n, v in values.items() if n not in self._current or not math.isfinite(v)}
            self._current |= values
            self._store(self.step, values)
        elif any("loss" in name for name in values) or (reading.absolute and self.found):
            ahead = counted and not reading.redrawn and (reading.counter or 0) > (self._last.counter or 0)
            self.found |= "val_loss" in values
            self._store((reading.counter or 0) + self._offset if ahead else self.step or 1, values)

    def _advance(self, reading: Reading) -> None:
        counter, last = reading.counter, self._last
        epoch, last_epoch = (None if r.epoch is None else math.floor(r.epoch) for r in (reading, last))
        self._last = reading
        if counter is not None and counter == last.counter and epoch == last_epoch:
            return
        self._current = {}
        if counter is None:
            self.step += 1
            return
        if self._first_counter is None:
            self._first_counter = counter
        elif last.counter is not None and counter <= last.counter:
            if reading.absolute and (epoch or 0) <= (last_epoch or 0):
                self.step = max(counter, 1)
                return
            # Otherwise it has resumed from a checkpoint, and will catch up.
            if epoch != last_epoch or counter <= self._first_counter or reading.redrawn:
                self._offset += max(last.total or 0, last.counter)
        self.step = max(counter + self._offset, self.step + 1)

    def _store(self, step: int, values: dict[str, float]) -> None:
        for name in values:
            if len(self._names) < _MAX_SERIES or name in ("loss", "val_loss", "step_ms"):
                self._names.add(name)
        row = self._rows.setdefault(step, {})
        for name, value in values.items():
            if name in self._names and math.isfinite(row.get(name, 0)):
                row[name] = value


def _promoted(reading: Reading) -> Reading:
    assert reading.weak_loss is not None
    reading.values["loss"] = reading.weak_loss
    return reading
