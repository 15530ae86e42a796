"""From the lines that a script prints beside its hooks, to records of its metrics and its progress."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from gputui import events
from gputui.logs import pairs
from gputui.logs.counters import Counters, Length
from gputui.logs.pairs import Count, Pair
from gputui.logs.passes import PassSorter, PrintedLine, Value, value_of
from gputui.logs.rounded_bars import count_in, is_rounded
from gputui.plaintext import plain
from gputui.protocol.limits import MOST_NAMES, Drops, KeptNames
from gputui.protocol.metric_names import SPLITS, meaning_of
from gputui.protocol.reporters import ProgressSource, Reporter

_MOST_EARLY_VALUES = 10_000
_COUNT = r"(?:\d{1,15}|\d{1,3}(?:\.\d{1,2})?[kMGT]?)"
_BAR = re.compile(
    r"(?P<label>[^|]{0,200}?)\s*"
    rf"(?:\d{{1,3}}%\|[^|]*\|\s*(?P<at>{_COUNT})/(?P<of>{_COUNT})|(?<!\S)(?P<count>\d{{1,15}})[a-z]{{1,9}})"
    r" \[\d[\d:]*[<,](?P<rest>.*)"
)
_NOT_THE_SCRIPTS = re.compile(
    r"^\s*(File \"|Traceback|wandb: |\w*(Error|Exception)\b.*: \w+ )|Warning: |mlflow\."
    r"|\btorch/\S+\.py:\d+\] "  # torch's own log, where [0/1] numbers a compilation.
)
_NOT_SERIES = ("step", "epoch")

_Values = defaultdict[str, list[tuple[int, float]]]


class OwnMetrics:
    """Reads one rank's lines."""

    def __init__(self, rank: int, pattern: str | None, drops: Drops | None = None) -> None:
        self._rank, self._drops = rank, drops or Drops()
        self._pattern = re.compile(pattern) if pattern else None
        self._matched: set[str] = set()
        """The pattern's groups that a training process has printed."""
        self._counters, self._length = Counters(), Length()
        self._names = KeptNames(self._drops)
        self._early: defaultdict[str, list[Value]] = defaultdict(list)
        """What came before the first step. It is a setting, unless it comes again."""
        self._on_bars: dict[str, str] = {}
        self._passes = PassSorter()
        self._heading: str | None = None
        self._step = 0

    def read(self, record: events.Printed) -> Iterator[events.Record]:
        values: defaultdict[Reporter, _Values] = defaultdict(lambda: defaultdict(list))
        for step, raw in record.lines:
            line = "\t".join(map(plain, raw.split("\t")))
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
            yield events.Progress(
                t=time.time(), rank=self._rank, by=ProgressSource.PRINTED, **length._asdict()
            )

    def search(self, step: int, lines: Iterable[str]) -> Iterator[events.Record]:
        """Applies the pattern to lines whose steps are not known, for the groups that have no better ones."""
        matched: _Values = defaultdict(list)
        for line in lines:
            for pair in self._by_pattern(
                plain(self._drops.within_the_limit(line.rstrip("\r").rpartition("\r")[2]))
            ):
                if pair.name not in self._matched:
                    matched[pair.name].append((step, pair.value))
        yield from self._records({Reporter.PATTERN_IN_OUTPUT: matched})

    def _values_in(self, line: str, step: int, taken: set[float]) -> list[Value]:
        """`taken` are the values that the pattern has found in the line."""
        if _NOT_THE_SCRIPTS.search(line):
            return []
        if step != self._step:
            self._step, self._heading = step, None
        bar = _BAR.match(line)
        found, counts = self._read_and_count(line, step, bar)
        found = [pair for pair in found if pair.value not in taken]
        new = self._unless_repeated(found, line, "")
        batch = next((one for one in reversed(counts) if _counts_batches(one)), None)
        if batch is None:
            return [value_of(step, pair) for pair in new]
        repeated = [pair for pair in found if pair not in new]
        split = _split_of(bar["label"]) if bar else pairs.split_in(line)
        return self._passes.sort(PrintedLine(step, batch, new, repeated, split, is_a_bar=bar is not None))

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
        if not (bar and _split_of(bar["label"]) in ("val", "test")):
            self._counters.see(counts, step, form)
        return found.pairs, counts

    def _unless_repeated(self, found: list[Pair], line: str, owner: str) -> list[Pair]:
        """A bar shows its last values each time that it is drawn."""
        if not _BAR.match(line):
            return found
        new = [pair for pair in found if self._on_bars.get(owner + pair.name) != repr(pair.value)]
        if len(self._on_bars) < 2 * MOST_NAMES:
            self._on_bars |= {owner + pair.name: repr(pair.value) for pair in new}
        return new

    def _by_pattern(self, line: str) -> list[Pair]:
        match, found = self._pattern.search(line) if self._pattern else None, []
        for name, text in match.groupdict().items() if match else ():
            if text and name not in _NOT_SERIES:
                with suppress(ValueError):
                    found.append(Pair(name, float(text.strip(" ,;%").replace(",", ""))))
        return found

    def _add(self, values: dict[Reporter, _Values], one: Value, *, is_early: bool) -> None:
        name = one.pair.name
        if is_early and name not in self._names:
            has_room = name in self._early or len(self._early) < 2 * MOST_NAMES
            if has_room and math.isfinite(one.pair.value) and len(self._early[name]) < _MOST_EARLY_VALUES:
                self._early[name].append(one)
            return
        if not self._names.admits(name):
            return
        for value in [*self._early.pop(name, []), one]:
            values[value.by][name].append((value.step, value.pair.value))

    def _records(self, values: dict[Reporter, _Values]) -> Iterator[events.Record]:
        for reporter, by_name in values.items():
            if by_name:
                yield events.Logged(t=time.time(), rank=self._rank, by=reporter, values=dict(by_name))


def _counts_batches(count: Count) -> bool:
    """Whether it counts batches, as a bar does, or "batch 3/20", "[3/20]" or "Test: [3/20]"."""
    return bool(count.total and (count.unit in ("bar", "batch", "") or pairs.split_in(count.unit)))


@lru_cache(maxsize=256)
def _split_of(label: str) -> str | None:
    """The data that a bar's label names. "Train/val" is the training's, and "val_loss 0.4" names none."""
    names = {word for pair in pairs.read(label).pairs for word in meaning_of(pair.name)}
    return next((split for split in SPLITS if split in meaning_of(label) - names), None)


def _count_of(bar: re.Match[str], line: str) -> Count:
    has_an_epochs_label = re.fullmatch(r"(?i)\W*(training )?epochs?\W*", bar["label"])
    counts_epochs = has_an_epochs_label or "epoch/s" in line or "s/epoch" in line
    total = count_in(bar["of"]) if bar["of"] else None
    return Count("epoch" if counts_epochs else "bar", count_in(bar["at"] or bar["count"]), total)
