"""From the lines that a script prints beside its hooks, to records of its metrics and its progress."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from gputui import events
from gputui.logs import pairs
from gputui.logs.counters import Counters, Length
from gputui.logs.pairs import Count, Pair
from gputui.logs.passes import PassSorter, Sorted
from gputui.logs.rounded_bars import count_in, is_rounded
from gputui.plaintext import plain
from gputui.protocol.metric_names import is_held_out, meaning_of
from gputui.protocol.reporters import Reporter, Witness

_MOST_NAMES = 100
_MOST_EARLY_VALUES = 10_000
_MOST_CHARS = 4_000
_COUNT = r"(?:\d{1,15}|\d{1,3}(?:\.\d{1,2})?[kMGT]?)"
_BAR = re.compile(
    r"(?P<label>[^|]{0,200}?)\s*"
    rf"(?:\d{{1,3}}%\|[^|]*\|\s*(?P<at>{_COUNT})/(?P<of>{_COUNT})|(?<!\S)(?P<count>\d{{1,15}})[a-z]{{1,9}})"
    r" \[\d[\d:]*[<,](?P<rest>.*)"
)
_NOT_THE_SCRIPTS = re.compile(
    r"^\s*(File \"|Traceback|wandb: |\w*(Error|Exception)\b.*: \w+ )|Warning: |mlflow\."
)
_NOT_SERIES = ("step", "epoch")

_Values = defaultdict[str, list[tuple[int, float]]]


class _Value(NamedTuple):
    step: int
    by: Reporter
    pair: Pair


class OwnMetrics:
    """Reads one rank's lines."""

    def __init__(self, rank: int, pattern: str | None) -> None:
        self._rank = rank
        self._pattern = re.compile(pattern) if pattern else None
        self._matched: set[str] = set()
        """The pattern's groups that a training process has printed."""
        self._counters, self._length = Counters(), Length()
        self._names: set[str] = set()
        self._early: defaultdict[str, list[_Value]] = defaultdict(list)
        """What came before the first step. It is a setting, unless it comes again."""
        self._on_bars: dict[str, str] = {}
        self._on_this_steps_bars: set[str] = set()
        self._passes = PassSorter()
        self._heading: str | None = None
        self._step = 0

    def read(self, record: events.Printed) -> Iterator[events.Record]:
        values: defaultdict[Reporter, _Values] = defaultdict(lambda: defaultdict(list))
        for step, raw in record.lines:
            line = "\t".join(map(plain, raw[:_MOST_CHARS].split("\t")))
            by_pattern = self._by_pattern(line)
            for pair in self._unless_repeated(by_pattern, line, "pattern"):
                values[Reporter.PATTERN][pair.name].append((step, pair.value))
                self._matched.add(pair.name)
            taken = {pair.value for pair in by_pattern}
            for one in self._values_in(line, step, taken):
                self._add(values, one, is_early=one.step <= record.began_after)
        yield from self._records(values)
        if record.lines and (length := self._counters.length()) != self._length:
            self._length = length
            yield events.Progress(t=time.time(), rank=self._rank, by=Witness.PRINTED, **length._asdict())

    def search(self, step: int, lines: Iterable[str]) -> Iterator[events.Record]:
        """Applies the pattern to lines whose steps are not known, for the groups that have no better ones."""
        matched: _Values = defaultdict(list)
        for line in lines:
            for pair in self._by_pattern(plain(line.rstrip("\r").rpartition("\r")[2][:_MOST_CHARS])):
                if pair.name not in self._matched:
                    matched[pair.name].append((step, pair.value))
        yield from self._records({Reporter.PATTERN_IN_OUTPUT: matched})

    def _values_in(self, line: str, step: int, taken: set[float]) -> list[_Value]:
        """`taken` are the values that the pattern has found in the line."""
        if _NOT_THE_SCRIPTS.search(line):
            return []
        if step != self._step:
            self._step, self._heading, self._on_this_steps_bars = step, None, set()
        bar = _BAR.match(line)
        if bar and (split := _split_of(bar)):
            found = pairs.read(f"{split}: {bar['rest']}").pairs
            new = [pair for pair in self._unless_repeated(found, line, "") if pair.value not in taken]
            return [_Value(step, self._reporter_on(bar, pair), pair) for pair in new]
        found, counts = self._read_and_count(line, step, bar)
        new = [pair for pair in self._unless_repeated(found, line, "") if pair.value not in taken]
        if pairs.split_in(bar["label"] if bar else line):
            counts = []  # It says itself what it is of.
        return [_value_of(one) for one in self._passes.sort(step, counts, new)]

    def _reporter_on(self, bar: re.Match[str], pair: Pair) -> Reporter:
        """For a value on an evaluation's bar. One that first shows when the bar is full is its result."""
        is_new = pair.name not in self._on_this_steps_bars
        self._on_this_steps_bars.add(pair.name)
        is_full = bar["at"] is not None and bar["at"] == bar["of"]
        return Reporter.PRINTED if is_new and is_full else Reporter.PRINTED_BATCHES

    def _read_and_count(
        self, line: str, step: int, bar: re.Match[str] | None
    ) -> tuple[list[Pair], list[Count]]:
        found = pairs.read(f"{bar['label']}, {bar['rest']}" if bar else line, self._heading)
        self._heading, counts = found.heading, found.counts
        form = " ".join(re.findall(r"[^\W\d]+", line)[:1])
        if bar:
            if not (bar["of"] and is_rounded(bar["of"])):
                counts = [*counts, _count_of(bar, line)]
            elif not any(count.unit == "epoch" for count in counts):
                self._counters.see_rounded(step, count_in(bar["at"]), count_in(bar["of"]))
            form = ""  # Scripts change a bar's label as they go.
        if [count.unit for count in counts] == ["", ""]:  # As in [3/25][50/1583].
            counts = [counts[0]._replace(unit="epoch"), counts[1]]
        self._counters.see(counts, step, form)
        return found.pairs, counts

    def _unless_repeated(self, found: list[Pair], line: str, owner: str) -> list[Pair]:
        """A bar shows its last values each time that it is drawn."""
        if not _BAR.match(line):
            return found
        new = [pair for pair in found if self._on_bars.get(owner + pair.name) != repr(pair.value)]
        if len(self._on_bars) < 2 * _MOST_NAMES:
            self._on_bars |= {owner + pair.name: repr(pair.value) for pair in new}
        return new

    def _by_pattern(self, line: str) -> list[Pair]:
        match, found = self._pattern.search(line) if self._pattern else None, []
        for name, text in match.groupdict().items() if match else ():
            if text and name not in _NOT_SERIES:
                with suppress(ValueError):
                    found.append(Pair(name, float(text.strip(" ,;%").replace(",", ""))))
        return found

    def _add(self, values: dict[Reporter, _Values], one: _Value, *, is_early: bool) -> None:
        name = one.pair.name
        if name not in self._names:
            if is_early:
                has_room = name in self._early or len(self._early) < 10 * _MOST_NAMES
                if has_room and math.isfinite(one.pair.value) and len(self._early[name]) < _MOST_EARLY_VALUES:
                    self._early[name].append(one)
                return
            if len(self._names) >= _MOST_NAMES and not (
                is_held_out(name) and len(self._names) < 2 * _MOST_NAMES
            ):
                return
            self._names.add(name)
        for value in [*self._early.pop(name, []), one]:
            values[value.by][name].append((value.step, value.pair.value))

    def _records(self, values: dict[Reporter, _Values]) -> Iterator[events.Record]:
        for reporter, by_name in values.items():
            if by_name:
                yield events.Logged(t=time.time(), rank=self._rank, by=reporter, values=dict(by_name))


def _split_of(bar: re.Match[str]) -> str | None:
    """The held-out data that a bar's label names. "Train/val" names none, and "val_loss 0.4" is a value."""
    label = bar["label"]
    if not is_held_out(label) or "train" in meaning_of(label) or pairs.read(label).pairs:
        return None
    return "test" if "test" in meaning_of(label) else "val"


def _value_of(one: Sorted) -> _Value:
    if one.is_of_an_evaluation:
        return _Value(one.step, Reporter.PRINTED_BATCHES, one.pair._replace(name=f"val_{one.pair.name}"))
    return _Value(
        one.step, Reporter.PRINTED_MEANS if one.pair.is_running_mean else Reporter.PRINTED, one.pair
    )


def _count_of(bar: re.Match[str], line: str) -> Count:
    has_an_epochs_label = re.fullmatch(r"(?i)\W*(training )?epochs?\W*", bar["label"])
    counts_epochs = has_an_epochs_label or "epoch/s" in line or "s/epoch" in line
    total = count_in(bar["of"]) if bar["of"] else None
    return Count("epoch" if counts_epochs else "bar", count_in(bar["at"] or bar["count"]), total)
