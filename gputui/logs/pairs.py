"""The named numbers in a line that a script prints beside its hooks.

The hooks have the training loss and the step, so this reader looks for everything else. It has to tell a
metric from the numbers in prose, and whose "loss" or "acc" it is: the training's, or the validation's.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gputui.logs.phrasing import plainly
from gputui.protocol.metric_names import SPLITS, is_quality, meaning_of

_NUMBER = re.compile(
    r"(?<![\w@.])(?<!\w[-/])(?P<number>[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
    r"|[-+]?(?:nan|inf)\b)"
    r"(?:\s*(?:/|of)\s*(?P<total>\d[\d,]*\d|\d)(?![\d.]\d))?"
    r"(?P<unit> ?%|[a-z]+(?:/\w+)?|(?:[.:-]\d+)+"
    r"| (?:ms|s|sec|secs|seconds|min|minutes|[KMG]i?B|(?-i:[KMB])(?! ?[:=]))\b)?"
    r"(?: ?\( *(?P<mean>-?\d+\.\d+(?:e[-+]?\d+)?)%?\))?",
    re.IGNORECASE | re.ASCII,
)
_ENDING = re.compile(r"(?: ?\([^()]{0,12}\))?[\"']?\s*(?P<sign>[:=|]|\bis|\bof)?\s*[\"'\[(#]*\s*$")
_CLAUSE_BREAK = re.compile(r"[,;|\t{}()\[\]<>!]|\s{2,}|\s[-*–]+\s|\.\s|\.\.+")
_WORD = re.compile(r"[^\W\d][\w/@.-]*")
_PROSE = re.compile(
    r"an?|and|are|as|at|by|for|from|in|into|is|it|of|on|over|than|that|the|to|was|were|with|after|before"
    r"|using|took|sav(ed|ing)|load(ed|ing)|found|got|has|have|will|line|version|(de|in)creased|improved|dropped"
)
_VARIANT = re.compile(r"\b(best|final|^ema(?=:))\b", re.IGNORECASE)
_COUNTERS = re.compile(
    r"(\w+ )*(epoch|ep|step|iter|iteration|it|itr|batch|update|episode|round|fold|frame|timestep)s?"
    r"( idx| num)?"
)
_BOOKKEEPING = re.compile(
    r"\b(time|eta|elapsed|runtime|duration|dt|remaining|seed|pid|rank|port|timestamp|size|v num"
    r"|params|parameters|total flo\w+|per second)\b|^data$"
)
_WHOLE = re.compile(r"\b(length|len|sps|fps|s|sec)$")
"""The names of metrics that are often whole numbers."""
_A_VALUE_FOLLOWS = re.compile(r": *[-+.\d]")
"""Then the number was a part of the name, as in "accuracy of 3: 93%"."""
_MOST_WORDS = 4


class Pair(NamedTuple):
    name: str
    value: float
    is_running_mean: bool = False
    """Whether it is an evaluation's mean so far, which stood in brackets."""


class Count(NamedTuple):
    """A place in the job, as in "epoch 3/10"."""

    unit: str
    at: int
    total: int | None


class PairsFound(NamedTuple):
    pairs: list[Pair]
    counts: list[Count]
    heading: str | None
    """The split that holds for the next line, as after "Validation:" or "Running validation..."."""


class _Key(NamedTuple):
    words: list[str]
    label: str
    """The text since the number before, apart from the words."""
    is_assigned: bool
    """Whether a sign such as = stands between it and the number."""


def read(line: str, heading: str | None = None) -> PairsFound:
    """`heading` is that of the line before."""
    line = plainly(line)
    found = _read(line, None)
    if not found.pairs:
        is_a_heading = len(line.split()) <= _MOST_WORDS + 2 and line.rstrip().endswith(
            (":", "...", "*", "=", "-")
        )
        named = split_in(line) if is_a_heading else None
        return found._replace(heading=named or (None if found.counts else heading))
    # A line that has a counter, or names its splits itself, is no longer under the heading.
    if not heading or found.counts or any(_names_a_split(pair.name) for pair in found.pairs):
        return found
    return _read(line, heading)._replace(heading=heading)


def _names_a_split(name: str) -> bool:
    return not meaning_of(name).isdisjoint(SPLITS)


def _read(line: str, heading: str | None) -> PairsFound:
    names = _Names(heading)
    values: dict[str, Pair] = {}
    counts: list[Count] = []
    for key, found in _keyed_numbers(line):
        names.note_label(key.label)
        phrase = " ".join(re.findall(r"[a-z0-9@]+", " ".join(key.words).lower()))
        if _is_a_counter(phrase) or _is_a_bare_count(key, phrase, found):
            names.note_label(" ".join(key.words))
            if count := _count(phrase, found):
                counts.append(count)
        elif _is_a_metric(key, phrase, found) and not _A_VALUE_FOLLOWS.match(line, found.end()):
            name = names.name_of(key.words, values, starts_the_line=not (counts or values))
            values[name] = _pair(name, found, is_held_out=names.split in ("val", "test"))
    return PairsFound(list(values.values()), counts, None)


def _keyed_numbers(line: str) -> Iterator[tuple[_Key, re.Match[str]]]:
    start = 0
    for found in _NUMBER.finditer(line):
        before, start = line[start : found.start()][-200:], found.end()
        ending = _ENDING.search(before[-40:])
        head = before[: len(before) - len(ending[0])] if ending else before
        clause = re.split(r"[:=]", _CLAUSE_BREAK.split(head.rstrip())[-1])[-1]
        label = head.rstrip()[: len(head.rstrip()) - len(clause)]
        sign = ending["sign"] if ending else None
        # A bar closes a cell of a table with one row, but elsewhere it lies between two fields.
        if sign == "|" and line.count("|") != 3:
            yield _Key([], before, False), found
        else:
            yield _Key(_WORD.findall(clause), label, sign in (":", "=", "|")), found


def _is_a_counter(phrase: str) -> bool:
    return _COUNTERS.fullmatch(phrase) is not None and not (is_quality(phrase) or " per " in phrase)


def _is_a_bare_count(key: _Key, phrase: str, found: re.Match[str]) -> bool:
    """Whether it is a count with no name of its own, as in "[3/25]", "Test: [10/196]" or "eval @ 200"."""
    if not key.words:
        return bool(found["total"])
    return len(meaning_of(phrase)) == 1 and split_in(phrase) is not None and found["number"].isdigit()


def _count(phrase: str, found: re.Match[str]) -> Count | None:
    at, total = (text.replace(",", "") if text else "" for text in (found["number"], found["total"]))
    if not at.isdigit() or len(at) > 15 or len(total) > 15:
        return None
    unit = "epoch" if "epoch" in phrase else phrase.rpartition(" ")[2]
    return Count(unit, int(at), int(total) if total else None)


def _is_a_metric(key: _Key, phrase: str, found: re.Match[str]) -> bool:
    unit, is_usual = (found["unit"] or "").strip(), is_quality(phrase)
    if not key.words or len(key.words) > _MOST_WORDS or unit not in ("", "%") or _BOOKKEEPING.search(phrase):
        return False
    if any(_PROSE.fullmatch(word.lower()) for word in key.words[-1 if key.is_assigned and is_usual else 0 :]):
        return False
    if re.search(r"\.[a-z]", key.words[-1]) and not is_usual:  # A file, or a module.
        return False
    is_a_whole_number = found["number"].lstrip("-").replace(",", "").isdigit()
    if found["total"] and not (is_usual or "correct" in phrase):
        return False
    is_short = len(key.words) <= 2 and (not is_a_whole_number or bool(_WHOLE.search(phrase)))
    return key.is_assigned or is_usual or is_short


def _pair(name: str, found: re.Match[str], *, is_held_out: bool) -> Pair:
    """In an evaluation the running mean, in brackets, ends as the result."""
    # The same value in other units may stand there too, as in "970/1000 (97.0%)".
    is_mean = bool(is_held_out and found["mean"] and not found["total"])
    value = float(found["mean" if is_mean else "number"].replace(",", ""))
    total = float(found["total"].replace(",", "")) if found["total"] else 0
    return Pair(name, 100 * value / total if total else value, is_mean)


def split_in(text: str) -> str | None:
    """The last of SPLITS that stands in a text as a word of its own."""
    words = [meaning_of(word) for word in re.findall(r"(?<![\w/.-])[A-Za-z]+(?![\w/-])", text)]
    return next((split for word in reversed(words) for split in SPLITS if word == {split}), None)


class _Names:
    """Names a line's metrics. In "Validation: loss 0.4, acc 0.9" the label holds for both."""

    def __init__(self, heading: str | None) -> None:
        self.split = heading
        self._covers_a_loss = True
        """After "val acc 0.9" in the middle of a line, a bare "loss" may as well be the training's."""
        self._variant = ""
        self._quantity: list[str] = []
        """What the last name measured, if a split came last in it: "loss" for "loss train"."""

    def note_label(self, label: str) -> None:
        if split := split_in(label):
            self.split, self._covers_a_loss = split, True
        if variant := _VARIANT.search(label):
            self._variant = variant[1].lower()

    def name_of(self, key: list[str], taken: dict[str, Pair], *, starts_the_line: bool) -> str:
        words = [word.strip(".-/").lower() for word in key]
        meaning, own_split = meaning_of(" ".join(words)), split_in(" ".join(words))
        if own_split and meaning == {own_split}:  # As in "loss train 0.5 valid 0.6".
            words += self._quantity
        elif not meaning.isdisjoint(SPLITS):
            # After a training loss, a bare "acc" may as well be the validation's.
            self.split, self._covers_a_loss = None if own_split == "train" else own_split, starts_the_line
        elif (
            self.split
            and self._covers(meaning, taken)
            and meaning | {self.split} not in map(meaning_of, taken)
        ):
            words.insert(0, self.split)
        self._quantity = [word for word in words if not split_in(word)] if split_in(words[-1]) else []
        if self._variant and self._variant not in meaning:
            words.insert(0, self._variant)
        return "_".join(words)

    def _covers(self, meaning: frozenset[str], taken: dict[str, Pair]) -> bool:
        is_the_second = any(meaning_of(name) - {"train"} == meaning for name in taken)
        return is_quality(" ".join(meaning)) and (
            self._covers_a_loss or is_the_second or "loss" not in meaning
        )
