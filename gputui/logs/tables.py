"""Reading a table row by row: CSV as programs and spreadsheets save it, or columns that a script prints."""

import csv
import re
import unicodedata
from collections.abc import Callable

from gputui.logs.fields import NOTHING, SPLIT_KEYS, VALIDATION, FieldRole, Meaning, meaning_of_name
from gputui.logs.reading import Reading, from_fields
from gputui.protocol.limits import MOST_LINE_CHARS

_NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?", re.ASCII)
_A_VALUE = re.compile(r"([:=] *[\"']?|loss +(is +)?)[-+]?(\.?(\d|nan|inf)|\*\*)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+")
_EMPTY = frozenset(("", "-", "–", "—", "n/a", "na", "#n/a", "none", "null", "no log"))
_LOSSES: tuple[FieldRole, ...] = ("loss", "average", "part", "val_loss")
_COUNTS: tuple[FieldRole, ...] = ("counter", "epoch", "episode")
_MAY_BE_A_HEADER = re.compile(r"loss|step|iter|epoch|episode", re.IGNORECASE)
_NAMES_RUNS = re.compile(r'"?[a-z_][a-z_/ ()]*"?[,;\t].* - ', re.IGNORECASE)
_ENDS_IN_A_NUMBER = re.compile(r"[ :=]\[?[-+]?\d[\d./e%-]*\]?$")
_IS_COUNTED = re.compile(r"^\[?\d+ ?/ ?\d+\]?$")
_SPACES = "  "

csv.field_size_limit(MOST_LINE_CHARS)  # A row with a longer text in it would be left out in silence.


class Table:
    def __init__(self, delimiter: str, names: list[str], complain: Callable[[str], None]) -> None:
        self.delimiter = delimiter
        self.names = names
        # Columns of several runs are never mixed. gputui.logs.exports gives each run a table of its own.
        run = next(filter(None, map(run_of, names)), "")
        self._meanings = [column(name) if run_of(name) in ("", run) else NOTHING for name in names]
        self._complain = complain
        self._decimal_comma: bool | None = True if delimiter == ";" else None
        self._saw_comma = False

    @classmethod
    def starting_at(cls, line: str, complain: Callable[[str], None]) -> "Table | None":
        """A table, if the line is a header: short names, no numbers, and a loss or a metric among them."""
        if not _MAY_BE_A_HEADER.search(line) or (_A_VALUE.search(line) and not _NAMES_RUNS.match(line)):
            return None
        splits = [(cells_of(line, delimiter), delimiter) for delimiter in (",", ";", "\t", "|", _SPACES)]
        names, delimiter = max(splits, key=lambda split: (_known_among(split[0]), len(split[0])))
        # A run's name may be anything, such as lr=0.1.
        if any(_A_VALUE.search(name.rpartition(" - ")[2]) for name in names):
            return None
        if any(len(name.rpartition(" - ")[2].split()) > 4 or _NUMBER.fullmatch(name) for name in names):
            return None
        roles = {column(name).role for name in names}
        is_counted = not roles.isdisjoint(_COUNTS) and not any(map(_ENDS_IN_A_NUMBER.search, names))
        has_metrics = is_counted and ("metric" in roles or ("other" in roles and delimiter in ",;\t"))
        return cls(delimiter, names, complain) if has_metrics or roles.intersection(_LOSSES) else None

    @property
    def has_a_loss(self) -> bool:
        return any(means.role in _LOSSES for means in self._meanings)

    def read(self, line: str) -> Reading | None:
        """What a row says, or None if the line is not one of the table's rows."""
        cells = cells_of(line, self.delimiter)
        if any(cells[len(self.names) :]) or (
            len(cells) < len(self.names) and self.delimiter in ("|", _SPACES)
        ):
            return None
        if self._decimal_comma is None or not self._saw_comma:
            self._learn_separator(cells)
        fields: list[tuple[Meaning, float, str]] = []
        unread = []
        for name, means, cell in zip(self.names, self._meanings, cells, strict=False):
            value = self._number(cell, whole=means.role == "counter" or "/" in cell)
            if value is not None:
                fields.append((means, value, ""))
            elif means.role in _COUNTS and not _IS_COUNTED.search(cell) and cell.lower() not in _EMPTY:
                return None  # It has no step, so it is something like a row of totals.
            elif means.role in _LOSSES and cell.lower() not in _EMPTY:
                unread.append(f"'{cell[:30]}' under '{name}' is not a number")
        if not fields:
            return None
        for problem in unread:
            self._complain(problem)
        splits = (cell for name, cell in zip(self.names, cells, strict=False) if name.lower() in SPLIT_KEYS)
        reading = from_fields(fields, validation=any(cell.lower() in VALIDATION for cell in splits))
        reading.from_table = reading.has_metric = True
        counted = any(means.role == "counter" for means in self._meanings)
        return None if counted and reading.counter is None else reading

    def _learn_separator(self, cells: list[str]) -> None:
        for means, cell in zip(self._meanings, cells, strict=False):
            if means.role != "counter" and _NUMBER.fullmatch(cell) and not _GROUPED.fullmatch(cell):
                if "," in cell and cell.rfind(",") > cell.rfind("."):
                    self._decimal_comma = self._saw_comma = True
                elif "." in cell:
                    self._decimal_comma = False

    def _number(self, cell: str, *, whole: bool) -> float | None:
        if not whole and _PLAIN_NUMBER.fullmatch(cell):
            return float(cell)
        cell = unicodedata.normalize("NFKC", cell)
        cell = re.sub(r"^=?[\"']|\"$|%$|(?<=\d)[\s'’](?=\d{3})", "", cell).replace("−", "-").strip()
        if whole:
            cell = cell.partition("/")[0]
        if not _NUMBER.fullmatch(cell):
            return None
        if _GROUPED.fullmatch(cell) and (whole or cell.count(",") + cell.count(".") > 1):
            cell = re.sub("[.,]", "", cell) if whole or len(set(re.findall("[.,]", cell))) == 1 else cell
        elif _GROUPED.fullmatch(cell) and "," in cell and self._decimal_comma is False:
            cell = cell.replace(",", "")
        if cell.rfind(",") > cell.rfind("."):
            cell = cell.replace(".", "").replace(",", ".")
        try:
            return float(cell.replace(",", ""))
        except ValueError:
            return None


def _known_among(names: list[str]) -> int:
    return sum(column(name).role in _COUNTS + _LOSSES and not re.search("[;\t]", name) for name in names)


def run_of(name: str) -> str:
    """The run that a column is of, where it is named "RUN - METRIC" as by wandb, or else nothing."""
    return name.rpartition(" - ")[0]


def column(name: str) -> Meaning:
    # A tracker's export puts the run's name first, and adds columns for the minimum and the maximum.
    if name.endswith(("__MIN", "__MAX")):
        return NOTHING
    return meaning_of_name(name.rpartition(" - ")[2])


def cells_of(line: str, delimiter: str) -> list[str]:
    if delimiter == _SPACES:
        return re.split(r"\s{2,}", line.strip())
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []
