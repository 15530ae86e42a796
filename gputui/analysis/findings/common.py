"""What several findings share: source lines, remedies, and steps whose amount of work varies."""

import re

import numpy as np

from gputui.analysis.metrics import logged, speedups
from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.protocol.series import StepSeries
from gputui.protocol.speedups import AUTO, TRIED_BY_AUTO, SpeedUp, listed

_REWARD = re.compile(r"reward|return|_rew_|episod", re.IGNORECASE)
_LENGTH = re.compile(r"length|(^|[_/])len\b|duration|score", re.IGNORECASE)


def at_line(line: str | None) -> str:
    return f" ({line})" if line else ""


def work_varies(run: RunData) -> bool:
    series = run.lead.series
    amounts = [
        curve for name, curve in logged.curves(run).items() if _REWARD.search(name) or _LENGTH.search(name)
    ]
    amounts += [series[StepSeries.TOKENS], series[StepSeries.SAMPLES]]
    return _calls_vary(run) or any(_follows_step_time(run, amount) for amount in amounts)


def has_rewards(run: RunData) -> bool:
    return any(map(_REWARD.search, logged.curves(run)))


def plays_episodes(run: RunData) -> bool:
    return _calls_vary(run) or (has_rewards(run) and work_varies(run))


def _calls_vary(run: RunData) -> bool:
    counted = run.lead.series[StepSeries.MODULE_CALLS].after(speedups.settled_after(run))
    calls = counted.y[~run.lead.series[StepSeries.HAS_PAUSE].lookup(counted.x)[0]]
    return bool(len(set(calls.tolist())) >= 4 and calls.max() >= 1.3 * calls.min())


def _follows_step_time(run: RunData, amounts: Series) -> bool:
    steps, values = amounts.thinned(1000)
    found, step_ms = speedups.settled_ms(run).lookup(np.floor(steps))
    values = values[found]
    if len(values) < 5 or not np.isfinite(values).all() or not (np.ptp(values) and np.ptp(step_ms)):
        return False
    return bool(np.ptp(values) > 0.3 * np.abs(values).max() and np.corrcoef(values, step_ms)[0, 1] > 0.7)


def speedup_remedy(run: RunData, *names: SpeedUp) -> dict[str, str] | None:
    """The value for --speedups. None for a preset or a log, and for a run that has had them all."""
    had = {*run.config.speedups, *speedups.in_use(run), *speedups.first_steps(run)}
    new = set(names) - had - (TRIED_BY_AUTO if speedups.has_had_auto(run) else set())
    return {"speedups": listed(new)} if speedups.can_be_sped_up(run) and new else None


def auto_remedy(run: RunData) -> dict[str, str] | None:
    return {"speedups": AUTO} if speedups.can_take_auto(run) else None
