"""`sweep`: makes the variants of a preset or a command, and runs them in turns."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

import msgspec

from gputui.analysis.compare.comparison import Group
from gputui.analysis.compare.goals import Goal
from gputui.config.presets import Preset
from gputui.config.resolve import resolve
from gputui.config.run_config import Config
from gputui.config.schema import Profiling
from gputui.config.secrets import masked
from gputui.config.values import format_value
from gputui.data.meta import Meta
from gputui.errors import UsageError
from gputui.recorder.launch import LaunchOptions, check_repeatable
from gputui.runs.folder import DEFAULT_GRACE_S, RunFolder
from gputui.trials.lifecycle import Plan, SequentialTrials, TrialSpec

MAX_VARIANTS = 64


class Sweep(SequentialTrials):
    title = "Sweep"
    grace_s = DEFAULT_GRACE_S

    def __init__(self, variants: Sequence[TrialSpec], repeat: int, by: Goal | None = None) -> None:
        self.by = by
        self.variants = list(variants)
        self.total = len(variants) * repeat
        self._repeat = repeat
        super().__init__()

    def plan(self) -> Plan:
        """Yields the trials. Every other round runs backwards, so that drift favours no variant."""
        for round_number in range(self._repeat):
            for trial in self.variants[:: -1 if round_number % 2 else 1]:
                _ = yield trial

    def groups(self) -> list[Group]:
        groups = [
            Group(spec.label, [verdict for verdict in self.finished if verdict.name == spec.label])
            for spec in self.variants
        ]
        return [group for group in groups if group.verdicts]


def variants(
    presets: Sequence[Preset], vary: Mapping[str, Sequence[str]], changes: Mapping[str, str], device: str
) -> list[TrialSpec]:
    """A trial for every combination. All are validated before the first one starts."""
    combinations = list(product(presets, product(*vary.values())))
    if not 0 < len(combinations) <= MAX_VARIANTS:
        raise UsageError(f"That makes {len(combinations):,} variants, and a sweep can have {MAX_VARIANTS}.")
    if "nproc" in vary and "profile.kind" not in changes and not any(preset.command for preset in presets):
        # Profile for the share of computation, and do it last, so that the profiler slows no timed step.
        changes = {"profile.kind": "torch", "profile.at_end": "yes", **changes}
    trials: list[TrialSpec] = []
    for preset, values in combinations:
        chosen = dict(zip(vary, values, strict=True))
        config = resolve(preset, {**changes, **chosen}, device)
        label_parts = [config.title] if len(presets) > 1 or not vary else []
        label_parts += [masked(f"{key}={value}") for key, value in chosen.items()]
        trials.append(TrialSpec(" ".join(label_parts), config))
    return distinct(trials)


def distinct(trials: Sequence[TrialSpec]) -> list[TrialSpec]:
    """Numbers the variants that are given twice, as one may to see the noise, and drops any baseline."""
    result: list[TrialSpec] = []
    for index, trial in enumerate(trials):
        twins = [other.label for other in trials[:index]].count(trial.label)
        config = msgspec.structs.replace(trial.config.without_repeats(), baseline=None)
        label = f"{trial.label} #{twins + 1}" if twins else trial.label
        result.append(trial._replace(label=label, config=config))
    return result


def parse_vary(options: Sequence[str]) -> dict[str, list[str]]:
    vary: dict[str, list[str]] = {}
    for option in options:
        key, _, text = (part.strip() for part in option.partition("="))
        values = [value.strip() for value in text.split(",")]
        if not key or not all(values) or key in vary:
            raise UsageError(f"--vary takes KEY=A,B, once for each key, not '{option}'.")
        vary[key] = values
    return vary


def meta_of(group: Group) -> Meta:
    return RunFolder(Path(group.typical.path)).meta


def repeats_of(groups: Sequence[Group]) -> list[TrialSpec]:
    trials = []
    for group in groups:
        meta = meta_of(group)
        check_repeatable(meta.config)
        trials.append(TrialSpec(group.label, meta.config, LaunchOptions.repeating(meta)))
    return distinct(trials)


def with_and_without(meta: Meta, ran: Config, remedy: Mapping[str, str]) -> list[TrialSpec]:
    """A run's settings, and the same with a remedy. `ran` is the variant that the run took."""
    check_repeatable(meta.config)
    before = msgspec.structs.replace(ran, profile=Profiling())
    after = msgspec.structs.replace(before, params=before.params | dict(remedy))

    def label(config: Config) -> str:
        return " ".join(f"{key}={format_value(config.params[key])}" for key in remedy)

    options = LaunchOptions.repeating(meta)
    return distinct([TrialSpec(label(config), config, options) for config in (before, after)])
