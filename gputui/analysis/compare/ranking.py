"""Which run is best by a metric. One that died keeps its value, but comes after those that did not."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from gputui.analysis.compare import goals
from gputui.analysis.compare.goals import Goal
from gputui.analysis.verdict import Verdict


class RankedGroup(NamedTuple):
    """A run, or a group of repeats, by one metric."""

    label: str
    values: list[float]
    """Those of its healthy runs or, with a `disqualification`, of the others."""
    disqualification: str | None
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
    entries: list[RankedGroup]
    order: list[int]
    """Indices of the entries, from the best on."""
    best: int | None
    notes: list[str]


def disqualification_of(verdict: Verdict) -> str | None:
    """Why a run's figures cannot make it the best. One that only missed a limit still counts."""
    if verdict.cause:
        return "had a NaN or inf" if verdict.cause.kind == "nan" else "crashed"
    if verdict.status == "interrupted":
        return "was interrupted"
    if any(check.name == "learning" and check.status == "fail" for check in verdict.checks):
        return "failed the learning check"
    return None


def ranked_group(label: str, verdicts: Sequence[Verdict], goal: Goal) -> RankedGroup:
    healthy = [verdict for verdict in verdicts if not disqualification_of(verdict)]
    values = [value for verdict in healthy or verdicts if (value := goals.value(verdict, goal)) is not None]
    is_partial = any(verdict.status in ("stopped", "running") for verdict in healthy)
    return RankedGroup(label, values, None if healthy else disqualification_of(verdicts[0]), is_partial)


def best_first(entries: Sequence[RankedGroup], goal: Goal) -> list[int]:
    def place(index: int) -> tuple[bool, bool, float]:
        entry = entries[index]
        return entry.value is None, entry.disqualification is not None, _cost(entry.value or 0, goal)

    return sorted(range(len(entries)), key=place)


def rank(entries: list[RankedGroup], goal: Goal, *, was_asked_for: bool = True) -> Ranking:
    order = best_first(entries, goal)
    eligible = [index for index in order if entries[index].values and not entries[index].disqualification]
    notes = _notes([entries[index] for index in eligible], entries, goal)
    return Ranking(
        goal=goal,
        was_asked_for=was_asked_for,
        entries=entries,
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


def _notes(eligible: list[RankedGroup], entries: list[RankedGroup], goal: Goal) -> list[str]:
    notes = list(filter(None, [direction_hint(goal)]))
    best = next(iter(eligible), None)
    for entry in entries:
        if entry.disqualification and entry.value is not None and (not best or _is_ahead(entry, best, goal)):
            value = goal.format_value(entry.value)
            notes.append(f"{entry.label} reached {value}, but is not best: it {entry.disqualification}.")
    if best is None:
        return notes
    if lacking := [entry.label for entry in entries if not entry.values and not entry.disqualification]:
        notes.append(f"Not ranked, for lack of {goal.name}: {', '.join(lacking)}.")
    if partial := [entry.label for entry in eligible if entry.is_partial]:
        notes.append(f"Ranked on a part of the run, which was stopped or goes on: {', '.join(partial)}.")
    if tied := [entry.label for entry in eligible[1:] if entry.value == best.value]:
        notes.append(f"{best.label} ties with {', '.join(tied)}.")
    elif len(eligible) > 1 and _overlap(best, eligible[1]):
        notes.append(f"The repeats of {best.label} and {eligible[1].label} overlap, so it may be chance.")
    return notes


def _is_ahead(entry: RankedGroup, other: RankedGroup, goal: Goal) -> bool:
    return _cost(entry.value or 0, goal) <= _cost(other.value or 0, goal)


def _overlap(entry: RankedGroup, other: RankedGroup) -> bool:
    return min(entry.values) <= max(other.values) and min(other.values) <= max(entry.values)
