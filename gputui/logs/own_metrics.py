"""From the lines that a script prints beside its hooks, to records of its metrics and its progress."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gputui import events
from gputui.logs import pairs
from gputui.logs.counters import Counters, Length
from gputui.logs.pairs import Count, Pair
from gputui.logs.rounded_bars import count_in, is_rounded
from gputui.plaintext import plain
from gputui.protocol.metric_names import is_held_out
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


class OwnMetrics:
    """Reads one rank's lines."""

    def __init__(self, rank: int, pattern: str | None) -> None:
        self._rank = rank
        self._pattern = re.compile(pattern) if pattern else None
        self._matched: set[str] = set()
        """The pattern's groups that a training process has printed."""
        self._counters, self._length = Counters(), Length()
        self._names: set[str] = set()
        self._early: _Values = defaultdict(list)
        """What came before the first step. It is a setting, unless it comes again."""
        self._on_bars: dict[str, str] = {}
        self._heading: str | None = None
        self._step = 0

    def read(self, record: events.Printed) -> Iterator[events.Record]:
        printed: _Values = defaultdict(list)
        matched: _Values = defaultdict(list)
        for step, raw in record.lines:
            line = "\t".join(map(plain, raw[:_MOST_CHARS].split("\t")))
            found = self._pairs_in(line, step)
            if by_pattern := self._by_pattern(line):
                for name, value in self._unless_repeated(by_pattern, line, "pattern"):
                    matched[name].append((step, value))
            taken = {value for _, value in by_pattern}
            for name, value in found:
                if value not in taken:
                    self._add(printed, name, step, value, is_early=step <= record.began_after)
        self._matched |= matched.keys()
        yield from self._records({Reporter.PATTERN: matched, Reporter.PRINTED: printed})
        if record.lines and (length := self._counters.length()) != self._length:
            self._length = length
            yield events.Progress(t=time.time(), rank=self._rank, by=Witness.PRINTED, **length._asdict())

    def search(self, step: int, lines: Iterable[str]) -> Iterator[events.Record]:
        """Applies the pattern to lines whose steps are not known, for the groups that have no better ones."""
        matched: _Values = defaultdict(list)
        for line in lines:
            for name, value in self._by_pattern(plain(line.rstrip("\r").rpartition("\r")[2][:_MOST_CHARS])):
                if name not in self._matched:
                    matched[name].append((step, value))
        yield from self._records({Reporter.PATTERN_IN_OUTPUT: matched})

    def _pairs_in(self, line: str, step: int) -> list[Pair]:
        if _NOT_THE_SCRIPTS.search(line):
            return []
        if step != self._step:
            self._step, self._heading = step, None
        bar = _BAR.match(line)
        found = pairs.read(f"{bar['label']}, {bar['rest']}" if bar else line, self._heading)
        self._heading, counts = found.heading, found.counts
        form = " ".join(re.findall(r"[^\W\d]+", bar["label"] if bar else line)[:1])
        if bar and is_held_out(form) and not pairs.read(bar["label"]).pairs:
            return []  # Its values are those of single batches.
        if bar:
            if not (bar["of"] and is_rounded(bar["of"])):
                counts = [*counts, _count_of(bar, line)]
            elif not any(count.unit == "epoch" for count in counts):
                self._counters.see_rounded(step, count_in(bar["at"]), count_in(bar["of"]))
            form = ""  # Scripts change a bar's label as they go.
        if [count.unit for count in counts] == ["", ""]:  # As in [3/25][50/1583].
            counts = [counts[0]._replace(unit="epoch"), counts[1]]
        self._counters.see(counts, step, form)
        return self._unless_repeated(found.pairs, line, "")

    def _unless_repeated(self, found: list[Pair], line: str, owner: str) -> list[Pair]:
        """A bar shows its last values each time that it is drawn."""
        if not _BAR.match(line):
            return found
        new = [pair for pair in found if self._on_bars.get(owner + pair.name) != repr(pair.value)]
        if len(self._on_bars) < 2 * _MOST_NAMES:
            self._on_bars |= {owner + name: repr(value) for name, value in new}
        return new

    def _by_pattern(self, line: str) -> list[Pair]:
        match, found = self._pattern.search(line) if self._pattern else None, []
        for name, text in match.groupdict().items() if match else ():
            if text and name not in _NOT_SERIES:
                with suppress(ValueError):
                    found.append(Pair(name, float(text.strip(" ,;%").replace(",", ""))))
        return found

    def _add(self, values: _Values, name: str, step: int, value: float, *, is_early: bool) -> None:
        if name not in self._names:
            if is_early:
                has_room = name in self._early or len(self._early) < 10 * _MOST_NAMES
                if has_room and math.isfinite(value) and len(self._early[name]) < _MOST_EARLY_VALUES:
                    self._early[name].append((step, value))
                return
            if len(self._names) >= _MOST_NAMES and not (
                is_held_out(name) and len(self._names) < 2 * _MOST_NAMES
            ):
                return
            self._names.add(name)
            values[name] += self._early.pop(name, [])
        values[name].append((step, value))

    def _records(self, values: dict[Reporter, _Values]) -> Iterator[events.Record]:
        for reporter, by_name in values.items():
            if by_name:
                yield events.Logged(t=time.time(), rank=self._rank, by=reporter, values=dict(by_name))


def _count_of(bar: re.Match[str], line: str) -> Count:
    has_an_epochs_label = re.fullmatch(r"(?i)\W*(training )?epochs?\W*", bar["label"])
    counts_epochs = has_an_epochs_label or "epoch/s" in line or "s/epoch" in line
    total = count_in(bar["of"]) if bar["of"] else None
    return Count("epoch" if counts_epochs else "bar", count_in(bar["at"] or bar["count"]), total)
