"""Ultralytics' YOLO, whose loss is known to be the sum of the parts that it logs."""

import re
from collections.abc import Iterable

from gputui.logs.fields import meaning
from gputui.logs.reading import Reading, from_fields
from gputui.protocol.logged import LoggedName, words_of
from gputui.protocol.series import StepSeries

_HEADER = re.compile(r"\bEpoch +GPU_mem +((?:\w*loss +)+)Instances +Size")
_NUMBER = r"(?:\d+\.?\d*(?:e[-+]\d+)?|nan|inf)"
_ROW = re.compile(
    rf"(?<![\w/])(?P<epoch>\d{{1,9}})/(?P<epochs>\d{{1,9}}) +[\d.]+G +(?P<cells>(?:{_NUMBER} +)+)\d+ +\d+:"
    r"(?:.*?(?<!\d)(?P<at>\d{1,9})/(?P<of>\d{1,9})(?:.*?(?<![\d.])(?P<rate>\d+\.?\d*)(?P<unit>it/s|s/it))?)?"
)
_RESULTS = re.compile(rf"\s*all +\d+ +\d+ +({_NUMBER}) +({_NUMBER}) +({_NUMBER}) +({_NUMBER})")
_RESULT_NAMES = ("val_precision", "val_recall", "val_map50", "val_map50_95")
_PARTS = frozenset(("box", "cls", "dfl", "obj", "seg", "pose", "kobj", "sem", "angle", "rle"))


def are_its_parts(names: Iterable[str]) -> bool:
    """Whether these are the losses in its results.csv or its event files, such as train/box_loss."""
    words = [words_of(name) for name in names]
    kinds = {one[1] for one in words if len(one) == 3 and one[0] in ("train", "val") and one[2] == "loss"}
    return len(kinds) == len(words) >= 3 and {"box", "cls"} <= kinds <= _PARTS


def add_up(reading: Reading) -> None:
    """Gives a row of its results.csv a loss and a validation loss."""
    for prefix, total in (("train_", StepSeries.LOSS), ("val_", StepSeries.VAL_LOSS)):
        parts = [name for name in reading.values if name.startswith(prefix) and name.endswith("_loss")]
        if total not in reading.values and len(parts) >= 3 and are_its_parts(parts):
            reading.values[total] = sum(reading.values[name] for name in parts)


class PrintedTable:
    """What it prints: a header and a row for each epoch, with a progress bar at the end of the row."""

    def __init__(self, names: list[str]) -> None:
        self.epoch: tuple[int, int] | None = None
        """The last row's epoch, and the total."""
        self._names = names
        self._awaits_results = False

    @classmethod
    def starting_at(cls, line: str) -> "PrintedTable | None":
        header = _HEADER.search(line) if "GPU_mem" in line else None
        return cls(header[1].split()) if header else None

    def read(self, line: str) -> Reading | None:
        # The best weights are validated once more at the end. Those results are not the last epoch's.
        if self._awaits_results and (results := _RESULTS.match(line)):
            self._awaits_results = False
            values = zip(map(LoggedName, _RESULT_NAMES), map(float, results.groups()), strict=True)
            return Reading(dict(values), has_metric=True)
        row = _ROW.search(line)
        losses = [float(cell) for cell in row["cells"].split()] if row else []
        if not row or len(losses) != len(self._names):
            return None
        self.epoch, self._awaits_results = (int(row["epoch"]), int(row["epochs"])), True
        reading = from_fields(
            [(meaning(name), loss, "") for name, loss in zip(self._names, losses, strict=True)]
        )
        reading.values[StepSeries.LOSS], reading.epoch = sum(losses), self.epoch[0]
        if row["at"]:
            reading.counter, reading.total = int(row["at"]), int(row["of"])
            reading.redrawn = reading.is_running_mean = True
        if rate := float(row["rate"] or 0):
            reading.values[StepSeries.STEP_MS] = 1000 / rate if row["unit"] == "it/s" else 1000 * rate
        # The first drawing comes before the bar has counted its batch.
        return None if reading.counter == 0 else reading
