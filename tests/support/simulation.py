"""Running the search of `tune`, and its scheduling, on made-up trials, whose true gains are known."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from gputui.analysis.tuning.measurement import Measurement
from gputui.protocol.speedups import TRIED_BY_AUTO, SpeedUp, in_order
from gputui.protocol.trials import Choice, StepProfile
from gputui.speedups.choice import plan
from gputui.speedups.choice.timing import StepTime
from gputui.speedups.choice.weighing import Weighing
from gputui.speedups.switchboard import Switchboard, WatchedJob
from gputui.trials.tune.budget import Budget
from gputui.trials.tune.result import result_of
from gputui.trials.tune.scheduler import TrialScheduler
from gputui.trials.tune.search import SpeedSearch
from gputui.trials.tune.timed_trial import TrialState

EVERY_KIND = {"elementwise": 0.4, "convolutions": 0.6}
"""With these shares of the GPU's time, the profile speaks for every candidate."""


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
    """Between processes. Two stretches of one process differ by a third of that, beside their own error."""
    losses: object = smooth_losses
    draws: bool = True
    """Whether `workers` changes its random draws."""
    fails: object = lambda changes: False
    turns_off: object = lambda pace: ()
    """The names that turn themselves off in a trial."""
    step_ms: float = 40
    start_s: float = 3
    compile_s: float = 0
    """What `compile` adds to a start. Once those kernels are cached, it adds a quarter of that."""
    capture_s: float = 0
    """What `replay` takes to set up."""
    width: int = 4
    data_share: float = 0
    kinds: dict = field(default_factory=lambda: EVERY_KIND)
    log: list = field(default_factory=list)
    """Each round that was asked for."""


class Machine:
    """It runs a script's trials on a clock of its own."""

    def __init__(self, script, seed):
        self.script, self.random = script, np.random.default_rng(seed)
        self.now_s, self.cached = 0, set()

    def start(self, request, is_concurrent):
        return Trial(self, request, is_concurrent)

    def around(self, value, spread):
        return value * math.exp(self.random.normal(0, spread))

    def choose(self, named, choosing, plain_ms):
        """Runs the real plans, with every speed-up acting whether it gains or not. Gives their time too."""
        job = WatchedJob(lambda *_: None, lambda _: None, lambda: 0)
        board, spent_s = Switchboard(named, job, is_auto=True), 0
        board.wanted -= TRIED_BY_AUTO - set(choosing.among)
        board.applicable = set(board.wanted)

        def run(steps):
            nonlocal spent_s
            time = None
            with suppress(StopIteration):
                while steps.send(time) is not None:
                    board.in_use |= board.wanted - board.paused
                    mean_ms = plain_ms / self.script.gain(board.in_use - board.paused)
                    mean_ms = self.around(mean_ms, math.hypot(self.script.noise / 3, 0.015))
                    time = StepTime(mean_ms, 0.015 * mean_ms, max(round(400 / mean_ms), 4))
                    spent_s += 0.15 + (time.steps + 1) * mean_ms / 1000

        run(plan.choose(board))
        spent_s += self.script.capture_s * ("replay" in board.wanted)
        within_s = math.inf if choosing.within_s is None else choosing.within_s - self.script.start_s
        deadline_s = min(spent_s + choosing.weighing_s, within_s)
        weighing = Weighing(board, lambda: deadline_s - spent_s, set_up_s=spent_s, has_pauses=lambda: False)
        run(weighing.plan(choosing.weighs))
        return frozenset(board.in_use), weighing.gains, board.why_no_gain(), spent_s

    def measure(self, request, start_s):
        """Gives the length of its turn too."""
        script, (changes, pace) = self.script, request
        plain_ms, chose = self.around(script.step_ms, script.noise), pace.choosing is not None
        if script.fails(tried := changes | frozenset(pace.choosing.among if chose else ())):
            return Measurement(changes=tried, chose=chose, failure="It broke."), 0
        failed = {name: "it was turned off" for name in tried if name in script.turns_off(pace)}
        gains, no_gain, set_up_s = {}, {}, script.capture_s * ("replay" in changes)
        turn_s = set_up_s
        if chose:
            among = [name for name in pace.choosing.among if name not in failed]
            choosing = pace.choosing._replace(among=among)
            changes, gains, no_gain, turn_s = self.choose(changes - set(failed), choosing, plain_ms)
            set_up_s = script.capture_s * ("replay" in changes)
        step_ms = plain_ms / script.gain(changes)
        steps = max(pace.steps, 8, round(1000 * max(pace.least_s, 1.2 * pace.steady_s) / step_ms))
        busy_ms = self.around((1 - script.data_share) * script.step_ms / script.gain(changes), 0.01)
        profile = StepProfile(busy_ms, {kind: share * busy_ms for kind, share in script.kinds.items()}, [])
        why_not = {name: "it does not apply" for name in SpeedUp if name not in script.usable.split()}
        inexact = in_order(changes & {"workers"} if script.draws else ())
        measurement = Measurement(
            changes=changes,
            chose=chose,
            usual_ms=step_ms,
            losses=script.losses(self.random, steps, changes),
            start_s=start_s,
            set_up_s=set_up_s,
            data_ms=script.data_share * step_ms,
            choice=Choice(in_order(changes), inexact, gains, why_not, no_gain, failed),
            profile=profile if pace.is_profiled else None,
        )
        return measurement, turn_s + steps * step_ms / 1000 + (5 if chose else 0)


class Trial:
    """It stands in for a TimedTrial."""

    idle_s = longest_idle_s = 0

    def __init__(self, machine, request, is_concurrent):
        self.machine, self.request, self.is_concurrent = machine, request, is_concurrent
        self.measurement, self.launched_s = None, machine.now_s
        self.kernels = request.changes & {"compile", "bf16", "tf32"}
        start_s = machine.script.start_s
        if "compile" in request.changes:
            start_s += machine.script.compile_s / (4 if self.kernels in machine.cached else 1)
        self.outcome, self.turn_s = machine.measure(request, start_s)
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
        self.enter(TrialState.TIMED, self.turn_s)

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
    rounds, measurements = search.plan(), None
    stopped, first_result_s = False, None
    while not stopped:
        try:
            script.log.append(rounds.send(measurements))
        except StopIteration:
            break
        first_result_s = first_result_s or (search.proved and machine.now_s)
        scheduler.begin(script.log[-1])
        while (measurements := scheduler.poll(stopping=stopped)) is None:
            machine.now_s = min(machine.now_s + 1, *(trial.until_s for trial in scheduler.running))
            stopped = machine.now_s >= stop_after_s
    if stopped:
        search.stop(measurements)
    result = result_of(search, ["python", "train.py"], stopped=stopped)
    result.first_result_s = first_result_s or machine.now_s
    return result, machine.now_s


def outcomes(result):
    return {row.name: row.outcome for row in result.tried}


def reasons(result):
    return {row.name: row.reason for row in result.tried}


def product(**gains):
    return lambda changes: math.prod(gains.get(name, 1) for name in changes)
