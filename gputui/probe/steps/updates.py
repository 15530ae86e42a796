"""Ending an update, whether a hook has told of it or not, and choosing how closely to watch the next."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from gputui.probe.steps.accumulation import Groups
from gputui.probe.steps.cached_gradients import CachedGradients
from gputui.probe.steps.clearing import Clearing
from gputui.probe.steps.figures import Figures
from gputui.probe.steps.forward import ForwardWatch
from gputui.probe.steps.losses import LossFinder
from gputui.probe.steps.optimizers import Optimizers
from gputui.probe.steps.passes import Grade
from gputui.probe.steps.shortcut import Shortcut
from gputui.probe.steps.silent import SilentUpdates, is_held_too_long
from gputui.probe.steps.tracker import Moment, StepTracker
from gputui.probe.watcher import watcher
from gputui.protocol.series import Phase, StepSeries


@dataclass
class Habits:
    """What is known of the way in which a script trains."""

    compiles: bool = False
    """Whether it has used Dynamo."""
    allows_shortcuts: bool = True
    saw_update: bool = False
    """Whether an optimizer's hook has fired. Until then, a changed weight shows an update."""
    overdue_after: int = 2
    """More passes than this with no update are not its usual accumulation."""
    several_threads: bool = False
    had_a_closure: bool = False
    """Whether the latest update ran its backward pass itself, as under Lightning."""


class Updates:
    def __init__(
        self,
        habits: Habits,
        optimizers: Optimizers,
        losses: LossFinder,
        figures: Figures,
        forward: ForwardWatch,
    ) -> None:
        self.silent = SilentUpdates(optimizers.first_weight)
        self.clearing = Clearing(optimizers)
        self.cached = CachedGradients(optimizers)
        self.groups: defaultdict[int, Groups] = defaultdict(Groups)
        """By each optimizer's id."""
        self.has_fetched = False
        """Whether a batch has come since the latest pass. It shows that a change in doubt ended a step."""
        self._habits, self._optimizers, self._losses = habits, optimizers, losses
        self._figures, self._forward = figures, forward

    def end_if_silent(self, tracker: StepTracker) -> None:
        """Looks for an update that has fired no hook."""
        passes = watcher.passes.current()
        # With several threads, the weight that has changed may be another's.
        if not passes.is_mid_step or self._habits.several_threads or not self.silent.happened():
            return
        hook_may_follow = self._optimizers.alive and not (self._habits.compiles or tracker.has_stepped)
        if hook_may_follow and passes.grade is Grade.LOSS:
            passes.held_ends.append((len(passes.losses), Moment(tracker.clock.now(), time.time())))
            if self.has_fetched or is_held_too_long(passes):
                self.end_held(tracker)
        else:
            self.end_held(tracker)
            self._end_unhooked(tracker)

    def end_held(self, tracker: StepTracker) -> None:
        """Takes the changes that were in doubt for updates, as no optimizer's hook has followed them."""
        passes = watcher.passes.current()
        if not passes.held_ends or watcher.manual:
            return
        ends, losses, start = passes.held_ends, passes.take(), 0
        for count, moment in ends:
            passes.add(Grade.LOSS, losses[start:count])
            self._end_unhooked(tracker, moment)
            start = count
        if losses[start:]:
            passes.add(Grade.LOSS, losses[start:])

    def _end_unhooked(self, tracker: StepTracker, at: Moment | None = None) -> None:
        watcher.open_account().updates += 1
        self.end(tracker, next(iter(self._optimizers.all()), None), at=at)

    def end(
        self,
        tracker: StepTracker,
        optimizer: Any,
        skipped: bool = False,
        hooked: bool = False,
        at: Moment | None = None,
        free_steps: int = 0,
    ) -> None:
        """Hands the passes that wait to the tracker, as one update. `free_steps` may take the shortcut."""
        if watcher.manual:
            return
        passes = watcher.passes.for_update()
        if not passes.count:
            return
        self._habits.saw_update = self._habits.saw_update or hooked
        if passes.grade is Grade.UNREAD:
            watcher.open_account().unread_passes += passes.count
        elif passes.grade in (Grade.INPUT_GRADIENT, Grade.INNER_GRADIENT):
            self._figures.batches.used()
        if not tracker.has_stepped:
            self._figures.describe(list(self._optimizers.weights()))
            self._habits.overdue_after = 2 * passes.count + 2
        key = 0 if self._habits.several_threads else id(optimizer)
        alone = optimizer is None or self._habits.several_threads or len(self._optimizers.alive) < 2
        counter, steps_before = self._figures.counter, tracker.clock.steps
        if not alone:
            tracker.begin_update(key)
        if skipped:
            tracker.values[StepSeries.SKIPPED] = 1
        have_own_batches = self._figures.batches.count_used() >= passes.count
        self._figures.add_to_step(tracker, optimizer, alone=alone)
        is_usual = hooked and alone and passes.grade is Grade.LOSS and self._losses.is_plain
        if hooked:
            tracker.check_only(self.clearing.take_cleared(passes))
        steps = tracker.clock.steps
        groups = self.groups[key]
        if passes.grade is Grade.LOSS and not self._habits.several_threads:
            passes.losses = groups.scaled(
                tracker, passes.losses, passes.divisor, have_own_batches=have_own_batches
            )
        tracker.end_update(key, passes.take(), alone, at)
        ended_steps, is_between_steps = tracker.clock.steps - steps_before, tracker.clock.steps > steps
        counter.updated(tracker, ended_steps, is_between_steps=is_between_steps, is_late=not hooked)
        if tracker.times_phases:
            self._forward.arm()
            tracker.clock.begin(Phase.FORWARD)
        elif is_usual and free_steps > 1 and not counter.is_listening and self._can_take_a_shortcut():
            self._forward.disarm()
            most_passes = 1 if self.clearing.one_pass_is_usual else self._habits.overdue_after
            batches = self._figures.batches
            watcher.shortcut = Shortcut(
                tracker, self._losses, batches, optimizer, most_passes, groups.usual_size, free_steps
            )

    def _can_take_a_shortcut(self) -> bool:
        needs_watching = self._habits.had_a_closure or self.clearing.steps_to_watch or self.cached.are_used
        return self._habits.allows_shortcuts and len(watcher.passes) == 1 and not needs_watching
