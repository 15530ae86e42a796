"""When a script's speed-ups came and went, which steps followed the last change, and what `auto` gained.

The step time jumps at each change, so figures and findings are taken from the settled steps alone.
"""

from typing import NamedTuple

import numpy as np

from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.events import Profile
from gputui.protocol.series import StepSeries
from gputui.protocol.speedups import AUTO, TRIED_BY_AUTO, SpeedUp

_MIN_SETTLED_STEPS = 5
"""Until so many steps have been timed since a change, those before it still count."""
REPLAYING = frozenset({SpeedUp.REPLAY, SpeedUp.CUDA_GRAPHS})


class SpeedUpChange(NamedTuple):
    step: int
    name: str
    is_on: bool


def in_use(run: RunData) -> frozenset[str]:
    return frozenset(run.lead.facts.speedups or ())


def first_steps(run: RunData) -> dict[str, int]:
    """The step at which each was first used, by the job's own count. It may be off by now."""
    return {name: step + run.steps_before for name, step in (run.lead.facts.speedup_steps or {}).items()}


def changes(run: RunData) -> list[SpeedUpChange]:
    """In the order of their steps. Older runs have none, as their speed-ups were on from start to end."""
    began = first_steps(run)
    found = [SpeedUpChange(step, name, is_on=True) for name, step in began.items()]
    before: frozenset[str] = frozenset()
    seen = before
    for t, names in run.lead.speedups_by_time:
        for name in sorted((before ^ names) & seen & began.keys()):
            found.append(SpeedUpChange(max(_step_at(run, t), began[name]), name, is_on=name in names))
        before, seen = names, seen | names
    return sorted(found, key=lambda change: change.step)


def _step_at(run: RunData, t: float) -> int:
    """The step that was under way at a Unix time."""
    ends = run.lead.series[StepSeries.TIME]
    return run.steps_before + int(np.searchsorted(ends.y, t, side="right")) + 1


def settled_after(run: RunData) -> int:
    """The step of the last change that enough timed steps have followed, or 0."""
    timed = run.lead.timed_ms
    steps = (change.step for change in reversed(changes(run)))
    return next((step for step in steps if len(timed.after(step)) >= _MIN_SETTLED_STEPS), 0)


def settled_ms(run: RunData) -> Series:
    """The times of the lead's steps that count for the statistics."""
    step = settled_after(run)
    return run.lead.timed_ms.after(step) if step else run.lead.timed_ms


def settled_profile(run: RunData) -> Profile | None:
    """The torch profile, unless it shows the job as it was before a change."""
    profile = run.lead.profiles.get("torch")
    return profile if profile and profile.first_step >= settled_after(run) else None


def can_be_sped_up(run: RunData) -> bool:
    """Whether it is a user's command, in which the probe has seen steps."""
    return bool(run.config.command) and run.from_log is False


def can_take_auto(run: RunData) -> bool:
    return can_be_sped_up(run) and not has_had_auto(run)


def has_had_auto(run: RunData) -> bool:
    """By --speedups or by `gputui.speed_up()`, of which a short run may show only the names."""
    facts, asked = run.lead.facts, run.config.speedups
    by_the_script = not asked and facts.speedups is not None and in_use(run) <= TRIED_BY_AUTO
    return AUTO in asked or facts.plain_step_ms is not None or by_the_script


class Gain(NamedTuple):
    plain_step_ms: float
    sped_up_step_ms: float

    @property
    def ratio(self) -> float:
        return self.plain_step_ms / self.sped_up_step_ms


def gain(run: RunData) -> Gain | None:
    """What `auto` has measured for the speed-ups that it still uses."""
    plain_ms, sped_up_ms = run.lead.facts.plain_step_ms or 0, run.lead.facts.sped_up_step_ms or 0
    is_measured = 0 < plain_ms < np.inf and 0 < sped_up_ms < np.inf
    return Gain(plain_ms, sped_up_ms) if is_measured and in_use(run) else None
