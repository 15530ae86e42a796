"""Running the search of `tune`, and its scheduling, on made-up trials, whose true gains are known."""

import math
from dataclasses import dataclass, field

import numpy as np

from gputui.analysis.tuning.measurement import Measurement
from gputui.protocol.speedups import ENGINES, SpeedUp
from gputui.trials.tune.budget import Budget
from gputui.trials.tune.result import result_of
from gputui.trials.tune.scheduler import TrialScheduler
from gputui.trials.tune.search import SpeedSearch
from gputui.trials.tune.timed_trial import TrialState


def smooth_losses(random, steps, changes):
    """They fall from 3 to 0.5. Each run has its own level, a slow wander and the noise of its batches."""
    wander = np.cumsum(random.normal(0, 0.003, steps))
    noise = random.normal(0, 0.03) + wander + random.normal(0, 0.15, steps)
    return (0.5 + 2.5 * np.exp(-np.arange(steps) / 80)) * np.exp(noise)


def rough_losses(random, steps, changes):
    """As a GAN's: long swings, and rare spikes."""
    swings = np.convolve(random.normal(0, 0.05, steps + 39), np.ones(40), "valid")
    return 5 * np.exp(swings + 0.2 * random.standard_t(3, steps).clip(-8, 8))


def plateau_losses(random, steps, changes):
    """As a BERT's from random weights: it leaves a plateau near step 105, and some runs fall back."""
    step = np.arange(steps)
    leaves_at = 105 + random.normal(0, 3) + (random.exponential(25) if random.random() < 0.2 else 0)
    leaves_at -= random.uniform(0, 25) if random.random() < 0.15 else 0
    is_high = step < leaves_at
    if random.random() < 0.2:
        falls_at = leaves_at + random.uniform(10, 100)
        is_high |= (falls_at < step) & (step < falls_at + random.uniform(20, 100))
    return np.where(is_high, random.normal(0.7, 0.02, steps), 0.35 * np.exp(random.normal(0, 0.25, steps)))


@dataclass
class Script:
    usable: str
    gain: object
    """From a set of names to its true gain."""
    noise: float = 0.05
    losses: object = smooth_losses
    fails: object = lambda changes: False
    turns_off: object = lambda steps: ()
    """The names that turn themselves off in a trial of so many steps."""
    step_ms: float = 40
    start_s: float = 3
    compile_s: float = 0
    """What an engine adds to a start. Once those kernels are cached, it adds a quarter of that."""
    width: int = 4
    data_share: float = 0.2
    log: list = field(default_factory=list)
    """Each round that was asked for."""


class Machine:
    """It runs a script's trials on a clock of its own."""

    def __init__(self, script, seed):
        self.script, self.random = script, np.random.default_rng(seed)
        self.now_s, self.cached = 0, set()

    def start(self, request, is_concurrent):
        return Trial(self, request, is_concurrent)

    def measure(self, request, start_s):
        script, (changes, pace) = self.script, request
        if script.fails(changes):
            return Measurement(changes=changes, failure="It broke.")
        step_ms = script.step_ms / script.gain(changes) * math.exp(self.random.normal(0, script.noise))
        steps = max(pace.steps, round(1000 * pace.least_s / step_ms))
        return Measurement(
            changes=changes,
            step_ms=step_ms,
            losses=script.losses(self.random, min(steps, round(1000 * pace.most_s / step_ms)), changes),
            start_s=start_s,
            data_share=script.data_share,
            turned_off={name: "it was turned off" for name in changes if name in script.turns_off(steps)},
            why_not={one: "it does not apply" for one in SpeedUp if one not in script.usable.split()},
        )


class Trial:
    """It stands in for a TimedTrial."""

    idle_s = longest_idle_s = 0

    def __init__(self, machine, request, is_concurrent):
        self.machine, self.request, self.is_concurrent = machine, request, is_concurrent
        self.measurement, self.launched_s = None, machine.now_s
        self.kernels = request.changes - {"workers", "cache_data", "fused_optimizer", "cudnn_benchmark"}
        start_s = machine.script.start_s
        if request.changes & ENGINES:
            start_s += machine.script.compile_s / (4 if self.kernels in machine.cached else 1)
        self.outcome = machine.measure(request, start_s)
        self.enter(TrialState.WARMING, start_s)

    def enter(self, state, seconds):
        self.state, self.until_s = state, self.machine.now_s + seconds

    def poll(self):
        if self.machine.now_s < self.until_s:
            return
        if self.state is TrialState.WARMING:
            self.machine.cached.add(self.kernels)
            self.enter(TrialState.WAITING, math.inf)
        elif self.state is TrialState.TIMED:
            self.enter(TrialState.ENDING, 0.5)
        else:
            self.measurement, self.state = self.outcome, TrialState.OVER

    def release(self):
        self.enter(TrialState.TIMED, len(self.outcome.losses) * self.outcome.step_ms / 1000)

    def cut(self):
        if self.state is not TrialState.ENDING:
            warming_s = self.machine.now_s - self.launched_s if self.state is TrialState.WARMING else 0
            self.outcome = Measurement(changes=self.request.changes, was_cut=True, cut_warming_s=warming_s)
            self.enter(TrialState.ENDING, 0.5)


def tune(script, seed, budget_s=3600, stop_after_s=math.inf):
    """The result, and the seconds that it took."""
    machine = Machine(script, seed)
    budget = Budget(budget_s, lambda: budget_s - machine.now_s, script.width)
    search, scheduler = SpeedSearch(frozenset(SpeedUp), budget), TrialScheduler(budget, machine.start)
    plan, measurements = search.plan(), None
    stopped = False
    while not stopped:
        try:
            script.log.append(plan.send(measurements))
        except StopIteration:
            break
        scheduler.begin(script.log[-1])
        while (measurements := scheduler.poll(stopping=stopped)) is None:
            machine.now_s = min(machine.now_s + 1, *(trial.until_s for trial in scheduler.running))
            stopped = machine.now_s >= stop_after_s
    if stopped:
        search.stop(measurements)
    return result_of(search, ["python", "train.py"], stopped=stopped), machine.now_s


def outcomes(result):
    return {row.name: row.outcome for row in result.tried}


def reasons(result):
    return {row.name: row.reason for row in result.tried}


def product(**gains):
    return lambda changes: math.prod(gains.get(name, 1) for name in changes)
