"""Which run is best by a metric. One that died keeps its value, but comes after those that did not."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gputui.analysis.compare import goals
from gputui.analysis.compare.goals import Goal
from gputui.analysis.verdict import Verdict


class Contender(NamedTuple):
    """A run, or a group of repeats, by one metric."""

    label: str
    values: list[float]
    """Those of its sound runs or, with a `flaw`, of the others."""
    flaw: str | None
    """Why it cannot be best, as in "crashed"."""
    is_partial: bool
    """Whether a run that counts was stopped or is still going."""

    @property
    def value(self) -> float | None:
        return statistics.median(self.values) if self.values else None


class Ranking(Struct, frozen=True, kw_only=True):
    goal: Goal
    was_asked_for: bool
    """False for the validation loss that is shown by default."""
    contenders: list[Contender]
    order: list[int]
    """Indices of the contenders, from the best on."""
    best: int | None
    notes: list[str]


def flaw_of(verdict: Verdict) -> str | None:
    """Why a run's figures cannot make it the best. One that only missed a limit still counts."""
    if verdict.cause:
        return "had a NaN or inf" if verdict.cause.kind == "nan" else "crashed"
    if verdict.status == "interrupted":
        return "was interrupted"
    if any(check.name == "learning" and check.status == "fail" for check in verdict.checks):
        return "failed the learning check"
    return None


def contender(label: str, verdicts: Sequence[Verdict], goal: Goal) -> Contender:
    sound = [verdict for verdict in verdicts if not flaw_of(verdict)]
    values = [value for verdict in sound or verdicts if (value := goals.value(verdict, goal)) is not None]
    is_partial = any(verdict.status in ("stopped", "running") for verdict in sound)
    return Contender(label, values, None if sound else flaw_of(verdicts[0]), is_partial)


def best_first(contenders: Sequence[Contender], goal: Goal) -> list[int]:
    def place(index: int) -> tuple[bool, bool, float]:
        one = contenders[index]
        return one.value is None, one.flaw is not None, _cost(one.value or 0, goal)

    return sorted(range(len(contenders)), key=place)


def rank(contenders: list[Contender], goal: Goal, *, was_asked_for: bool = True) -> Ranking:
    order = best_first(contenders, goal)
    eligible = [index for index in order if contenders[index].values and not contenders[index].flaw]
    notes = _notes([contenders[index] for index in eligible], contenders, goal)
    return Ranking(
        goal=goal,
        was_asked_for=was_asked_for,
        contenders=contenders,
        order=order,
        best=next(iter(eligible), None),
        notes=notes,
    )


def direction_hint(goal: Goal) -> str | None:
    if goal.highest or not goals.high_seems_good(goal.name):
        return None
    return f"The lowest {goal.name} counts as best. For the highest, use --by {goal.name}:max."


def _cost(value: float, goal: Goal) -> float:
    return -value if goal.highest else value


def _notes(eligible: list[Contender], contenders: list[Contender], goal: Goal) -> list[str]:
    notes = list(filter(None, [direction_hint(goal)]))
    best = next(iter(eligible), None)
    for one in contenders:
        if one.flaw and one.value is not None and (not best or _is_ahead(one, best, goal)):
            notes.append(f"{one.label} reached {goal.spell(one.value)}, but is not best: it {one.flaw}.")
    if best is None:
        return notes
    if lacking := [one.label for one in contenders if not one.values and not one.flaw]:
        notes.append(f"Not ranked, for lack of {goal.name}: {', '.join(lacking)}.")
    if partial := [one.label for one in eligible if one.is_partial]:
        notes.append(f"Ranked on a part of the run, which was stopped or goes on: {', '.join(partial)}.")
    if tied := [one.label for one in eligible[1:] if one.value == best.value]:
        notes.append(f"{best.label} ties with {', '.join(tied)}.")
    elif len(eligible) > 1 and _overlap(best, eligible[1]):
        notes.append(f"The repeats of {best.label} and {eligible[1].label} overlap, so it may be chance.")
    return notes


def _is_ahead(one: Contender, other: Contender, goal: Goal) -> bool:
    return _cost(one.value or 0, goal) <= _cost(other.value or 0, goal)


def _overlap(one: Contender, other: Contender) -> bool:
    return min(one.values) <= max(other.values) and min(other.values) <= max(one.values)
