"""Running the search of `tune` on made-up trials, whose true gains are known."""

import math
from dataclasses import dataclass, field

import numpy as np

from gputui.analysis.tuning.measurement import Measurement
from gputui.protocol.speedups import SpeedUp
from gputui.trials.tune.bench import Bench
from gputui.trials.tune.result import result_of
from gputui.trials.tune.search import SpeedSearch


def smooth_losses(random, steps, changes):
    """They fall from 3 to 0.5. Each run has its own level, a slow wander and the noise of its batches."""
    wander = np.cumsum(random.normal(0, 0.003, steps))
    noise = random.normal(0, 0.03) + wander + random.normal(0, 0.15, steps)
    return (0.5 + 2.5 * np.exp(-np.arange(steps) / 80)) * np.exp(noise)


def rough_losses(random, steps, changes):
    """As a GAN's: long swings, and rare spikes."""
    swings = np.convolve(random.normal(0, 0.05, steps + 39), np.ones(40), "valid")
    return 5 * np.exp(swings + 0.2 * random.standard_t(3, steps).clip(-8, 8))


@dataclass
class Script:
    usable: str
    gain: object
    """From a set of names to its true gain."""
    noise: float = 0.05
    losses: object = smooth_losses
    fails: object = lambda changes: False
    step_ms: float = 40
    start_s: float = 3
    width: int = 4
    data_share: float = 0.2
    log: list = field(default_factory=list)
    """Each round that was asked for."""


def tune(script, seed, budget_s=3600, stop_after_s=math.inf):
    """The result, and the seconds that it took."""
    random, spent_s = np.random.default_rng(seed), 0
    search = SpeedSearch(frozenset(SpeedUp), Bench(budget_s, lambda: budget_s - spent_s, script.width))
    why_not = {one: "it does not apply" for one in SpeedUp if one not in script.usable.split()}
    plan = search.plan()
    asked = next(plan)
    while spent_s < stop_after_s:
        script.log.append(asked)
        measurements = []
        for index, (changes, pace) in enumerate(asked.requests):
            step_ms = script.step_ms / script.gain(changes) * math.exp(random.normal(0, script.noise))
            cost_s = pace.steps * step_ms / 1000 + (0 if index % script.width else script.start_s)
            if budget_s - spent_s - cost_s < asked.ends_with_s:
                measurements.append(Measurement(changes=changes, was_cut=True))
                continue
            spent_s += cost_s
            figures = {"step_ms": step_ms, "start_s": script.start_s, "data_share": script.data_share}
            losses = script.losses(random, pace.steps, changes)
            sound = Measurement(changes=changes, losses=losses, why_not=why_not, **figures)
            measurements.append(
                Measurement(changes=changes, failure="It broke.") if script.fails(changes) else sound
            )
        try:
            asked = plan.send(measurements)
        except StopIteration:
            return result_of(search, ["python", "train.py"], stopped=False), spent_s
    return result_of(search, ["python", "train.py"], stopped=True), spent_s


def outcomes(result):
    return {row.name: row.outcome for row in result.tried}


def product(**gains):
    return lambda changes: math.prod(gains.get(name, 1) for name in changes)
