"""Says which speed-ups are on at this moment, and tells the user what becomes of each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.speedups import TRIED_BY_AUTO, SpeedUp, in_order
from gputui.speedups.budgets import SetUps

_NEVER_MET = {
    **dict.fromkeys(SpeedUp, "it calls no module, other than inside its own compiled code"),
    **dict.fromkeys((SpeedUp.TF32, SpeedUp.CUDNN_BENCHMARK), "it calls no module, and has no optimizer"),
    **dict.fromkeys((SpeedUp.WORKERS, SpeedUp.CACHE_DATA), "it trains with no DataLoader"),
    SpeedUp.FUSED_OPTIMIZER: "it has no optimizer of torch's",
}

Notify = Callable[[Topic, str], None]
"""Gives the user a notice."""


class WatchedJob(NamedTuple):
    """All that the speed-ups need of whoever watches the job. None of these raises."""

    notice: Notify
    facts: Callable[[Facts], None]
    steps_made: Callable[[], int]
    leave_step_untimed: Callable[[], None] = lambda: None
    counts_steps: bool = True
    """False if `steps_made` only gives the speed-ups' own count."""


class Switchboard:
    """A speed-up asks `is_on` whenever it is about to act, as the answer may change between any two steps."""

    def __init__(self, wanted: Iterable[SpeedUp], job: WatchedJob, *, is_auto: bool = False) -> None:
        self.job, self.is_auto = job, is_auto
        self.named = set(wanted)
        self.wanted = self.named | (TRIED_BY_AUTO if is_auto else set())
        """Those that were asked for, and have not been turned off."""
        self.paused: set[SpeedUp] = set()
        """Those that stand aside for now, so that the job can be timed without them."""
        self.in_use: set[SpeedUp] = set()
        self.coming: set[SpeedUp] = set()
        """Those that are getting ready, as a cache does that fills during a long first epoch."""
        self.cannot_pause: set[SpeedUp] = set()
        self.inexact: set[SpeedUp] = set()
        """Those that change the job's precision or its random draws, and so could not be compared exactly."""
        self.applicable: set[SpeedUp] = set()
        self.reasons: dict[SpeedUp, str] = {}
        """The first reason why each could not be applied to something."""
        self.turned_off: dict[SpeedUp, str] = {}
        self.dropped: set[SpeedUp] = set()
        """Those of them that were only no faster."""
        self.taken_back: dict[SpeedUp, str] = {}
        """Those that had to let go of one loader, and may go on with others."""
        self._declined: dict[SpeedUp, str] = {}
        self._matched: set[SpeedUp] = set()
        self._said: set[str] = set()
        self.is_step_untimed = False
        """Whether the step under way has had work that is no measure of the others."""
        self._first_steps: dict[str, int] = {}
        self._checks = 0
        self.has_a_static_graph = False
        """Whether the script has told DDP that every backward pass is alike."""
        self.pads_with_dropout = False
        """Whether `replay` feeds masks to a padded batch's dropout, which compiled code would not take."""
        self.set_ups = SetUps(self.leave_step_untimed)

    def is_on(self, speedup: SpeedUp) -> bool:
        return speedup in self.wanted and speedup not in self.paused

    @contextmanager
    def pausing(self, speedup: SpeedUp) -> Iterator[None]:
        before, self.paused = self.paused, self.paused | {speedup}
        try:
            yield
        finally:
            self.paused = before

    def fits(self, speedup: SpeedUp, why_not: str | None) -> bool:
        """Notes whether it applies to something that the script uses, even if it is not wanted."""
        if why_not is None:
            self.applicable.add(speedup)
        else:
            self.reasons.setdefault(speedup, why_not)
        return why_not is None

    def why_not(self) -> dict[SpeedUp, str]:
        """The reason, for each speed-up that applies to nothing that the script has used so far."""
        left_out = [speedup for speedup in SpeedUp if speedup not in self.applicable]
        return {speedup: self.reasons.get(speedup, _NEVER_MET[speedup]) for speedup in left_out}

    def why_no_gain(self) -> dict[SpeedUp, str]:
        """The reason, as far as one is known, for each that is not in use although nothing went wrong."""
        idle = {name: why for name, why in (self.reasons | self._declined).items() if name in self.wanted}
        return idle | {name: self.turned_off[name] for name in self.dropped}

    def decline(self, speedup: SpeedUp, reason: str) -> None:
        """Notes why one that applies was not used for a model. That is said unless it is used for another."""
        self._declined.setdefault(speedup, reason)

    def use(self, speedup: SpeedUp) -> None:
        """Call it when a speed-up acts. Only the first time costs anything."""
        if speedup not in self.in_use and speedup in self.wanted:
            self.in_use.add(speedup)
            self._first_steps.setdefault(str(speedup), self.job.steps_made() + 1)
            self.say_what_is_in_use()

    def turn_off(self, speedup: SpeedUp, reason: str, *, is_too_late: bool = False) -> None:
        """For the rest of the run. It is too late if it differs on calls like those that it has taken."""
        if speedup in self.wanted:
            self.wanted.remove(speedup)
            self.in_use.discard(speedup)
            if speedup in self._declined and speedup not in self._matched:
                reason += f"; {self._declined[speedup]}"
            self.turned_off[speedup] = reason
            self.say_what_is_in_use()
            words = f"was turned off at step {self.job.steps_made() + 1:,}: {reason}"
            if is_too_late:
                self.job.notice(Topic.SPEEDUP_DIFFERED, f"{speedup} {words}. Earlier steps may be wrong.")
            else:
                self.notify(speedup, words)

    def drop(self, speedup: SpeedUp, reason: str) -> None:
        """Turns off one that is no faster."""
        if speedup in self.wanted:
            self.dropped.add(speedup)
            self.turn_off(speedup, reason)

    def take_back(self, speedup: SpeedUp, reason: str) -> None:
        self.taken_back.setdefault(speedup, reason)
        self.notify(speedup, f"was taken back: {reason}")

    def notify(self, subject: str, words: str) -> None:
        if (text := f"{subject} {words}.") not in self._said:
            self._said.add(text)
            self.job.notice(Topic.SPEEDUP_NOT_APPLIED, text)

    def matched(self, *speedups: SpeedUp) -> None:
        """Counts a comparison of a model's outputs and gradients that has come out well."""
        self._matched.update(speedups)
        self._checks += 1
        self.job.facts(Facts(speedup_checks=self._checks))

    def leave_step_untimed(self) -> None:
        """For a step with work that is done once: a check, a capture, or filling a cache."""
        self.is_step_untimed = True
        self.job.leave_step_untimed()

    def say_what_is_in_use(self) -> None:
        in_use, steps = set(self.in_use), dict(self._first_steps)
        if SpeedUp.CUDA_GRAPHS in self.named and SpeedUp.REPLAY in in_use:
            in_use = in_use - ({SpeedUp.COMPILE, SpeedUp.REPLAY} - self.named) | {SpeedUp.CUDA_GRAPHS}
        self.job.facts(Facts(speedups=[str(speedup) for speedup in in_order(in_use)], speedup_steps=steps))

    def say_what_does_not_apply(self) -> None:
        """Of those that were asked for by name."""
        if self.named:
            self.say_what_is_in_use()
        for speedup, reason in self.why_not().items():
            if speedup in self.named:
                self.notify(speedup, f"was not applied: {reason}")

    def say_what_is_left_out(self) -> None:
        """Of those that apply, and have found nothing to do."""
        self.say_what_is_in_use()
        for speedup, reason in self._declined.items():
            is_of_interest = speedup is not SpeedUp.ATTENTION or speedup in self.named
            if speedup in self.wanted - self._matched and is_of_interest:
                self.notify(
                    speedup,
                    f"{'takes only the update' if speedup in self.in_use else 'was not applied'}: {reason}",
                )
        if self.is_auto and not self.in_use:
            self.notify("auto", "kept no speed-up: none made its steps faster")
