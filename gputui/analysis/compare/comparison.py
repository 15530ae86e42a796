"""Compares runs, or groups of repeats, with a baseline: speed, figures and what differs between them."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from gputui.analysis.compare import goals, settings
from gputui.analysis.compare import statistics as stats
from gputui.analysis.compare.command_lines import differing_flags
from gputui.analysis.compare.goals import Goal
from gputui.analysis.compare.ranking import Ranking, rank, ranked_group
from gputui.analysis.compare.same_work import (
    code_differences,
    describe_code_differences,
    variants_of_one_command,
    why_other_work,
)
from gputui.analysis.metrics import loss
from gputui.analysis.metrics.summaries import VAL_LOSS
from gputui.analysis.metrics.table import COMPARED
from gputui.analysis.verdict import Verdict
from gputui.config.run_config import SpeedSample
from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.events import FORMAT

_DIVERGENCE_SHARE = 0.05
_DIVERGENCE_FLOOR = 0.01
"""A gap that is always allowed, as a share of the first loss, so that two curves near 0 do not part."""


class Group(NamedTuple):
    label: str
    verdicts: list[Verdict]
    earlier: Sequence[SpeedSample] = ()
    """The repeats that a saved verdict carries."""

    @property
    def samples(self) -> list[SpeedSample]:
        return [*self.earlier, *filter(None, map(settings.usable_sample, self.verdicts))]

    @property
    def usable(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if settings.usable_sample(verdict)]

    @property
    def typical(self) -> Verdict:
        """The run that stands for the group in charts: the middle one by step time."""
        ordered = sorted(self.usable, key=lambda verdict: verdict.metrics.median_step_ms or 0)
        return ordered[len(ordered) // 2] if ordered else self.verdicts[0]


class GroupResult(Struct, frozen=True, kw_only=True):
    label: str
    runs: list[str]
    repeats: int
    """How many runs its speed comes from."""
    figures: dict[str, float | None]
    """By key, the median of each metric that the table marks as compared."""
    val_loss: float | None
    """The median of its runs' lowest."""
    throughput_unit: str | None
    speedup: float | None
    interval: tuple[float, float] | None
    outcome: stats.Outcome
    scaling_efficiency: float | None
    failures: dict[str, str]
    """By id, the headline of each run that died."""


class Comparison(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    judged_on: str
    groups: list[GroupResult]
    differences: dict[str, list[str | None]]
    flags: dict[str, list[str | None]] = {}
    """The flags that differ, where the runs are commands that are not the variants of one sweep."""
    notes: list[str]
    ranking: Ranking | None = None
    shown_by_flags: list[str] = []
    """The keys of `differences` that say at length what `flags` says."""

    @property
    def shown_differences(self) -> dict[str, list[str | None]]:
        rest = {key: values for key, values in self.differences.items() if key not in self.shown_by_flags}
        return self.flags | rest

    @property
    def all_notes(self) -> list[str]:
        return [*(self.ranking.notes if self.ranking else []), *self.notes]

    @property
    def lacks_an_error_bar(self) -> bool:
        """Whether some speed is compared with one run a side, so that repeats would add to it."""
        return any(map(_lacks_an_error_bar, self.groups))

    @property
    def baseline(self) -> int:
        return next(index for index, row in enumerate(self.groups) if row.outcome == "baseline")

    def as_document(self) -> dict[str, Any]:
        """What --json prints. There, a group's figures are keys of the group itself."""
        document: dict[str, Any] = msgspec.to_builtins(self)
        for group in document["groups"]:
            group.update(group.pop("figures"))
        del document["ranking"], document["shown_by_flags"]
        if (ranking := self.ranking) and ranking.was_asked_for:
            best = None if ranking.best is None else self.groups[ranking.best].label
            document |= {"by": str(ranking.goal), "best": best, "notes": self.all_notes}
            for group, entry in zip(document["groups"], ranking.entries, strict=True):
                group["by_value"] = entry.value
        return document


def labelled(groups: Sequence[Group]) -> list[Group]:
    """Adds an id to the label of each group that shares its label with another."""
    uses = Counter(group.label for group in groups)
    return [
        group._replace(label=f"{group.label} {group.verdicts[0].id[:4]}") if uses[group.label] > 1 else group
        for group in groups
    ]


def verdicts_of(groups: Sequence[Group]) -> list[Verdict]:
    return [verdict for group in groups for verdict in group.verdicts]


def compare(
    groups: Sequence[Group], baseline: int | None = None, runs: Sequence[RunData] = (), by: Goal | None = None
) -> Comparison:
    """Compares groups with the baseline. `runs` are their typical runs, to tell where their losses part."""
    if not groups:
        return Comparison(
            judged_on="step time", groups=[], differences={}, notes=[], ranking=by and rank([], by)
        )
    if baseline is None:
        baseline = next((index for index, group in enumerate(groups) if group.usable), 0)
    samples = [group.samples for group in groups]
    throughput = any(samples) and stats.by_throughput([sample for side in samples for sample in side])
    speeds = [stats.speeds(side, throughput) for side in samples]
    ranks = [group.typical.environment.world_size or 1 for group in groups]
    rows = []
    for index, group in enumerate(groups):
        alike = why_other_work(groups[baseline].typical.config, group.typical.config) is None
        comparable = alike and speeds[baseline] and speeds[index]
        ratio = stats.ratio(speeds[baseline], speeds[index]) if comparable else None
        if index == baseline and ratio:
            ratio = stats.Ratio(1.0, None)
        metrics = [verdict.metrics for verdict in group.usable or group.verdicts]
        scales = ratio is not None and throughput and len(set(ranks)) > 1
        rows.append(
            GroupResult(
                label=group.label,
                runs=[verdict.id for verdict in group.verdicts],
                repeats=len(samples[index]),
                figures={key: _median(getattr(measured, key) for measured in metrics) for key in COMPARED},
                val_loss=ranked_group(group.label, group.verdicts, Goal(VAL_LOSS)).value,
                throughput_unit=metrics[0].throughput_unit,
                speedup=ratio.value if ratio else None,
                interval=ratio.interval if ratio else None,
                outcome="baseline" if index == baseline else ratio.outcome if ratio else "unclear",
                scaling_efficiency=ratio.value * ranks[baseline] / ranks[index] if ratio and scales else None,
                failures={verdict.id: verdict.headline for verdict in group.verdicts if verdict.cause},
            )
        )
    typical = [group.typical for group in groups]
    differences = settings.differing(
        [settings.settings_of(verdict.config, verdict.environment) for verdict in typical]
    )
    flags = _flags(typical)
    return Comparison(
        judged_on="throughput" if throughput else "step time",
        groups=rows,
        differences=differences | code_differences(typical),
        flags=flags,
        notes=_code_notes(groups) + _notes(groups, rows, baseline, runs) + _ram_notes(groups, by),
        ranking=_ranking(groups, by),
        shown_by_flags=["command", *(key for verdict in typical for key in verdict.config.params)]
        if flags
        else [],
    )


def _flags(verdicts: list[Verdict]) -> dict[str, list[str | None]]:
    configs = [verdict.config for verdict in verdicts]
    commands = [config.command for config in configs if config.command]
    if len(commands) < len(configs) or all(variants_of_one_command(configs[0], other) for other in configs):
        return {}
    return differing_flags(commands)


def _ranking(groups: Sequence[Group], by: Goal | None) -> Ranking | None:
    goal = by or goals.default(verdicts_of(groups))
    if goal is None:
        return None
    ranking = rank(
        [ranked_group(group.label, group.verdicts, goal) for group in groups], goal, was_asked_for=bool(by)
    )
    first = groups[0].typical.config
    alike = not any(why_other_work(first, group.typical.config) for group in groups)
    if by or (alike and sum(bool(entry.values) for entry in ranking.entries) > 1):
        return ranking
    # Unasked, it names no winner among the losses of different jobs, or among one.
    return msgspec.structs.replace(ranking, best=None, notes=[])


def _code_notes(groups: Sequence[Group]) -> list[str]:
    notes = []
    if parts := describe_code_differences([group.typical for group in groups]):
        notes.append(f"The code differs between these runs, in {parts}.")
    for group in groups:
        if parts := describe_code_differences(group.verdicts):
            notes.append(f"The code differs between the repeats of {group.label}, in {parts}.")
    return notes


def _ram_notes(groups: Sequence[Group], by: Goal | None) -> list[str]:
    starts = {bool(verdict.metrics.warm_start) for verdict in verdicts_of(groups)}
    if by and by.name == "peak_ram_gb" and len(starts) > 1:
        return ["Only some runs came from the warm worker, and those show less RAM for the same work."]
    return []


def _notes(
    groups: Sequence[Group], rows: list[GroupResult], baseline: int, runs: Sequence[RunData]
) -> list[str]:
    notes = []
    if any(map(_lacks_an_error_bar, rows)):
        notes.append("With one run a side there is no error bar, and identical runs can differ by 15%.")
    if len({bool(group.typical.metrics.profile_ms) for group in groups}) > 1:
        notes.append("Only some runs were profiled, and on a GPU that slows their later steps.")
    if not any(group.usable or row.failures for group, row in zip(groups, rows, strict=True)):
        notes.append("No run has a timed step, so their speeds are not comparable.")
    for index, (group, row) in enumerate(zip(groups, rows, strict=True)):
        notes += [f"{row.label}, run {run_id}: {headline}" for run_id, headline in row.failures.items()]
        if not group.usable and not row.failures:
            if any(other.usable for other in groups):
                notes.append(f"{row.label} has no timed step, so its speed is not compared.")
        elif other_work := why_other_work(groups[baseline].typical.config, group.typical.config):
            notes.append(f"{row.label} is not comparable with the baseline: {other_work}.")
        elif sizes := _other_size(group.typical, groups[baseline].typical):
            notes.append(f"{row.label} has a model of another size, so it does other work: {sizes}.")
        elif runs and index != baseline:
            step = divergence_step(loss.curve(runs[baseline]), loss.curve(runs[index]))
            if step is not None:
                notes.append(f"The loss of {row.label} parts from the baseline's at step {step:,}.")
    return notes


def _lacks_an_error_bar(row: GroupResult) -> bool:
    return row.outcome != "baseline" and row.speedup is not None and row.interval is None


def _other_size(verdict: Verdict, baseline: Verdict) -> str | None:
    own, other = verdict.metrics.parameters, baseline.metrics.parameters
    return f"{own:,} parameters against {other:,}" if own and other and own != other else None


def divergence_step(curve: Series, other: Series) -> int | None:
    """The step from which two smoothed curves stay apart for at least a tenth of their common length."""
    steps, left, right = np.intersect1d(curve.x, other.x, assume_unique=True, return_indices=True)
    if len(steps) < 2:
        return None
    blocks = min(len(steps), max(50, min(len(steps) // 20, 200)))
    starts = np.linspace(0, len(steps), blocks, endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(steps))
    with np.errstate(all="ignore"):
        means = np.add.reduceat(curve.y[left], starts) / sizes
        other_means = np.add.reduceat(other.y[right], starts) / sizes
        apart = ~(
            np.abs(means - other_means)
            <= _DIVERGENCE_SHARE * np.abs(means) + _DIVERGENCE_FLOOR * abs(means[0])
        )
    length = max(blocks // 10, 1)
    lasting = np.flatnonzero(np.convolve(apart, np.ones(length, int), "valid") == length)
    return int(steps[starts[lasting[0]]]) if len(lasting) else None


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
