"""Finding the steps of the dicts that Hugging Face's Trainer prints. They have none of their own.

A dict waits until something else tells how far the job is:

- tqdm wipes its bar before it prints a dict, and then draws it with the exact count. The drawing before the
  dict may be stale, as a bar is drawn only ten times a second.
- Where the output is buffered, several dicts come at once. They are spread evenly up to the bar's count.
- With no bar, DeepSpeed's own lines count the steps. With neither, each dict is one step.
"""

import re
from collections.abc import Callable

from gputui.logs.reading import Reading
from gputui.logs.text import Bar, is_closing_average
from gputui.protocol.series import StepSeries

_DEEPSPEED_STEP = re.compile(r"\] step=(\d{1,15}), skipped=")
_EPOCH = re.compile(r"['\"]epoch['\"]: ['\"]?(\d{1,9}\.?\d*)")
_LEAST_WIPE_CHARS = 20
_MOST_BARS = 50


class TrainerSteps:
    def __init__(self, place: Callable[[Reading], None]) -> None:
        self.bar: Bar | None = None
        """The latest drawing of the bar that counts the training steps, once there has been a dict."""
        self._place = place
        self._waiting: list[Reading] = []
        self._bars: dict[int, Bar] = {}
        """The latest drawing of each bar, by its total. The latest of all is last."""
        self._was_wiped = self._awaits_redraw = self._has_dicts = False
        self._count = 0
        """The step of the last dict that was placed."""
        self._stride = 1
        self._deepspeeds: int | None = None
        self._last_epoch: float | None = None

    @property
    def furthest(self) -> int | None:
        """The last step that the job is known to have made."""
        return (self.bar.at if self.bar else self._deepspeeds) if self._has_dicts else None

    def note_line(self, line: str) -> None:
        if len(line) >= _LEAST_WIPE_CHARS and line.isspace():
            self._was_wiped = True
        elif "skipped=" in line and (found := _DEEPSPEED_STEP.search(line)):
            self._deepspeeds = int(found[1])
        elif is_closing_average(line) and (epoch := _EPOCH.search(line)):
            self._last_epoch = float(epoch[1])

    def note_bar(self, bar: Bar) -> None:
        self._was_wiped = False
        self._bars.pop(bar.total, None)
        self._bars[bar.total] = bar
        if len(self._bars) > _MOST_BARS:
            del self._bars[next(iter(self._bars))]
        if self.bar is None or bar.total != self.bar.total or bar.at < self.bar.at:
            return
        before, self.bar = self.bar, bar
        if self._awaits_redraw or bar.at == before.at:
            self._spread_to(bar.at, bar.step_ms)
        else:
            self._spread_to(before.at, before.step_ms)

    def add(self, reading: Reading) -> None:
        self._has_dicts = True
        has_loss = StepSeries.LOSS in reading.values
        if has_loss and not self._waiting:
            self.bar = self._training_bar()
        if not has_loss and not self._waiting and (self.bar is None or self.bar.at <= self._count):
            self._place_at(reading, None)
            return
        self._waiting.append(reading)
        self._awaits_redraw = self._was_wiped
        if has_loss and self.bar is None and (self._deepspeeds or 0) > self._count:
            self._spread_to(self._deepspeeds, None)

    def flush(self) -> None:
        """Places the dicts that still wait, by what is known now."""
        if self.bar:
            self._spread_to(self.bar.at, self.bar.step_ms)
        else:
            self._spread_to(None, None)

    def _training_bar(self) -> Bar | None:
        """Bars for loading data and for evaluating have filled up by the time that a loss is printed."""
        known = self._bars.get(self.bar.total) if self.bar else None
        if self.bar and known and self._count < self.bar.total:
            return self.bar if known.at == known.total or known.at >= self._count else known
        latest_first = list(reversed(self._bars.values()))
        unfinished = (bar for bar in latest_first[:2] if bar.at < bar.total)
        return next(unfinished, next(iter(latest_first), None))

    def _spread_to(self, count: int | None, step_ms: float | None) -> None:
        readings, self._waiting = self._waiting, []
        losses = [reading for reading in readings if StepSeries.LOSS in reading.values]
        if count is not None and losses and 0 < count < self._count:  # Another training has begun.
            self._count = 0
        start, seen = self._count, 0
        stride = self._stride_up_to(count, losses) if count and losses else self._stride
        for reading in readings:
            if StepSeries.LOSS not in reading.values:
                self._place_at(reading, count if seen == len(losses) and self._last_epoch is None else None)
                continue
            seen += 1
            self._count = max(round(start + stride * seen), self._count + 1)
            if step_ms and seen == len(losses):
                reading.values[StepSeries.STEP_MS] = step_ms
            self._place_at(reading, self._count)
        if losses:
            self._stride, self._last_epoch = max(round(stride), 1), None

    def _stride_up_to(self, count: int, losses: list[Reading]) -> float:
        """Dicts that come only as the job ends may stop before its last step. Their epochs say how far."""
        epoch = losses[-1].epoch
        if self._last_epoch and epoch and 0 < epoch < self._last_epoch:
            return round((count * epoch / self._last_epoch - self._count) / len(losses))
        return (count - self._count) / len(losses)

    def _place_at(self, reading: Reading, counter: int | None) -> None:
        reading.awaits_count, reading.epoch, reading.counter = False, None, counter
        if self.bar is None and self._deepspeeds is None:
            reading.elapsed_s = None  # The steps between two dicts are not known.
        self._place(reading)
