"""Follows the optimizers' updates, whether a hook tells of them or not, and hands each to the tracker.

Every update is counted, and needs a pass before it. One that has none goes into the process's account.
"""

from __future__ import annotations

import time
import weakref
from collections import defaultdict

from torch import Tensor
from torch.optim import Optimizer

from gputui.probe.core.backward.accumulation import Accumulation
from gputui.probe.core.backward.cached_gradients import CachedGradients
from gputui.probe.core.backward.cleared_gradients import ClearedGradients
from gputui.probe.core.backward.losses import LossFinder
from gputui.probe.core.backward.passes import BackwardKind, Passes
from gputui.probe.core.backward.unhooked_updates import UnhookedUpdates, is_held_too_long
from gputui.probe.core.dispatcher import Dispatcher
from gputui.probe.core.fast_path import FastPath
from gputui.probe.core.observer import Turn
from gputui.probe.core.phases import Phases
from gputui.probe.core.recording import Recording
from gputui.probe.core.script import Script
from gputui.probe.core.script.optimizers import can_change_weights, updates_under_way
from gputui.probe.core.steps import scalars
from gputui.probe.core.steps.tracker import Moment, StepTracker
from gputui.protocol.facts import Facts
from gputui.protocol.series import Phase, StepSeries
from gputui.torch_private.core import CAN_SKIP_CALLEES


class Updates:
    def __init__(
        self, recording: Recording, script: Script, losses: LossFinder, phases: Phases, observers: Dispatcher
    ) -> None:
        self._recording, self._script, self._losses = recording, script, losses
        self._phases, self._observers = phases, observers
        self.unhooked = UnhookedUpdates(script.optimizers.first_weight)
        self.cleared = ClearedGradients(script.optimizers)
        self.cached = CachedGradients(script.optimizers)
        self._groups: defaultdict[int, Accumulation] = defaultdict(Accumulation)
        """By each optimizer's id."""
        self.fast_path = FastPath(recording, script, losses, self._groups)
        self.has_fetched = False
        """Whether a batch has come since the latest pass. It shows that a change in doubt ended a step."""
        self._had_a_closure = False
        """Whether the latest update ran its backward pass itself, as under Lightning."""
        self._said_samples_unknown = False

    def optimizer_made(self, optimizer: Optimizer) -> None:
        optimizers = self._script.optimizers
        self.cached.look_again()
        self._groups.pop(id(optimizer), None)
        # Before any training, a library may run one update only to create the optimizer's state.
        optimizers.passes_at_update[id(optimizer)] = optimizers.pass_count or -1

    # Updates that a hook tells of

    def starts(self, optimizer: Optimizer) -> None:
        passes = self._recording.passes.current()
        if passes.update_depth:
            self.check_depth(passes, entering=1)
        passes.update_depth += 1
        if passes.update_depth == 1:
            passes.optimizer_id = id(optimizer)
            if not self._recording.capture:
                self._observers.announce.update_starts(optimizer)
            self._phases.mark(Phase.OTHER, then=Phase.OPTIMIZER)

    def ended(self, optimizer: Optimizer, skipped: bool = False) -> None:
        passes = self._recording.passes.current()
        if not passes.update_depth:
            return
        # Count again if it is nested: the outer optimizer may have caught an inner one's exception.
        passes.update_depth = 0 if passes.update_depth == 1 else updates_under_way() - 1
        if passes.update_depth:
            return
        self._had_a_closure = passes.closure_mark is not None
        passes.leave_update()
        if capture := self._recording.capture:
            self._script.saw_update = True
            capture.optimizer = capture.optimizer or weakref.ref(optimizer)
        else:
            self._phases.mark(Phase.OPTIMIZER)
            self.count(optimizer, skipped)

    def scaler_stepped(self, optimizer: Optimizer) -> None:
        """Ends a step that the scaler has skipped. After an overflow it never calls the optimizer."""
        recording = self._recording
        if recording.passes.current().count and not (recording.capture or recording.manual):
            self.count(getattr(optimizer, "optimizer", optimizer), skipped=True)

    def count(self, optimizer: Optimizer, skipped: bool = False) -> None:
        recording, optimizers, key = self._recording, self._script.optimizers, id(optimizer)
        self.fast_path.leave()
        saw_a_pass = optimizers.passes_at_update.get(key) != optimizers.pass_count
        saw_a_pass = saw_a_pass or recording.passes.current().count > 0
        optimizers.passes_at_update[key] = optimizers.pass_count
        if recording.tracker and saw_a_pass:
            self._announce_end(optimizer, skipped)
        if recording.manual:
            return
        if not optimizers.pass_count:
            self._observers.announce.update_without_a_pass(optimizer)
            self._observers.reads.deliver()
        if not saw_a_pass and can_change_weights(optimizer):
            recording.open_account().blind_updates += 1
        if recording.account:
            recording.account.updates += 1
        if recording.tracker:
            self.end_turn(recording.tracker, optimizer, skipped=skipped, hooked=True)

    def _announce_end(self, optimizer: Optimizer, skipped: bool) -> None:
        script = self._script
        self._observers.announce.update_ended(optimizer, skipped)
        if script.early_steps.are_on:
            script.early_steps.updated(optimizer)
            self._observers.announce.early_update_ended(optimizer)
            if id(optimizer) not in script.optimizers.alive:
                script.optimizers.add(optimizer)  # One that was copied or unpickled has never been made.
        self._observers.reads.deliver()

    def check_depth(self, passes: Passes, entering: int = 0) -> None:
        """Finds out whether the update that was under way still is, or has raised."""
        passes.update_depth = max(updates_under_way() - entering, 0)
        if not passes.update_depth:
            passes.leave_update()
            self.drop(passes)

    def drop(self, passes: Passes) -> None:
        """Drops passes that no update will use, as after an exception that the script catches."""
        self.fast_path.leave()
        losses = passes.take()
        self._script.batches.forget_used()
        self._observers.announce.passes_dropped()
        if self._recording.tracker:
            self._recording.tracker.check_only(losses)

    # Updates that fire no hook

    def end_if_unhooked(self, tracker: StepTracker) -> None:
        """Ends the step if a weight has changed since the last pass."""
        passes, script = self._recording.passes.current(), self._script
        # With several threads, the weight that has changed may be another's.
        if not passes.is_mid_step or script.several_threads or not self.unhooked.happened():
            return
        hook_may_follow = script.optimizers.alive and not (script.compiles or tracker.has_stepped)
        if hook_may_follow and passes.kind is BackwardKind.LOSS:
            passes.held_ends.append((len(passes.losses), (tracker.clock.now(), time.time())))
            if self.has_fetched or is_held_too_long(passes):
                self.end_held(tracker)
        else:
            self.end_held(tracker)
            self._end_unhooked(tracker)

    def end_held(self, tracker: StepTracker) -> None:
        """Takes the changes that were in doubt for updates, as no optimizer's hook has followed them."""
        passes = self._recording.passes.current()
        if not passes.held_ends or self._recording.manual:
            return
        ends, start = passes.held_ends, 0
        losses = passes.take()
        for count, moment in ends:
            passes.add(BackwardKind.LOSS, losses[start:count])
            self._end_unhooked(tracker, moment)
            start = count
        if losses[start:]:
            passes.add(BackwardKind.LOSS, losses[start:])

    def _end_unhooked(self, tracker: StepTracker, at: Moment | None = None) -> None:
        self._recording.open_account().updates += 1
        self.end_turn(tracker, next(iter(self._script.optimizers.all()), None), at=at)

    # Turns

    def end_turn(
        self,
        tracker: StepTracker,
        optimizer: Optimizer | None,
        *,
        skipped: bool = False,
        hooked: bool = False,
        at: Moment | None = None,
    ) -> None:
        """Hands the passes that wait to the tracker, as one update."""
        recording, script = self._recording, self._script
        if recording.manual:
            return
        passes = recording.passes.for_update()
        if not passes.count:
            return
        script.saw_update = script.saw_update or hooked
        if passes.kind is BackwardKind.UNREAD:
            recording.open_account().unread_passes += passes.count
        elif passes.kind in (BackwardKind.INPUT_GRADIENT, BackwardKind.INNER_GRADIENT):
            script.batches.used()
        if not tracker.has_stepped:
            script.overdue_after = 2 * passes.count + 2
        key = 0 if script.several_threads else id(optimizer)
        alone = optimizer is None or script.several_threads or len(script.optimizers.alive) < 2
        if not alone:
            tracker.begin_update(key)
        if skipped:
            tracker.values[StepSeries.SKIPPED] = 1
        have_own_batches = script.batches.count_used() >= passes.count
        self._add_samples_and_rate(tracker, optimizer, alone=alone)
        turn = Turn(tracker, optimizer, alone or not tracker.has_several_optimizers, hooked)
        self._observers.announce.turn_ends(turn)
        is_usual = hooked and passes.kind is BackwardKind.LOSS and self._losses.is_plain
        if hooked:
            tracker.check_only(self.cleared.take_cleared(passes))
        if passes.kind is BackwardKind.LOSS and not script.several_threads:
            group = self._groups[key]
            passes.losses = group.scaled(
                tracker, passes.losses, passes.divisor, have_own_batches=have_own_batches
            )
        tracker.end_update(key, passes.take(), alone, at)
        self._observers.announce.turn_ended(turn)
        if tracker.times_phases:
            self._phases.await_forward()
            tracker.clock.begin(Phase.FORWARD)
        elif is_usual and self._allows_the_fast_path(tracker):
            self._enter_the_fast_path(tracker, optimizer if alone else None)

    def say_if_samples_are_unknown(self) -> None:
        if not (self._script.batches.countable or self._said_samples_unknown):
            self._said_samples_unknown = True
            self._recording.facts(Facts(samples_unknown=True))

    def _add_samples_and_rate(
        self, tracker: StepTracker, optimizer: Optimizer | None, *, alone: bool
    ) -> None:
        values = tracker.values
        if samples := self._script.batches.take():
            values[StepSeries.SAMPLES] = values.get(StepSeries.SAMPLES, 0) + samples
        self.say_if_samples_are_unknown()
        if optimizer is not None and StepSeries.LR not in values:
            rate = optimizer.param_groups[0].get("lr")
            if isinstance(rate, (int, float)):
                values[StepSeries.LR] = rate
            elif isinstance(rate, Tensor) and alone:
                tracker.add_scalar(StepSeries.LR, scalars.keep_logged(rate, self._recording.gpu))

    def _allows_the_fast_path(self, tracker: StepTracker) -> bool:
        script = self._script
        if self._had_a_closure or self.cleared.steps_to_watch or self.cached.are_used or tracker.is_mid_round:
            return False
        if script.several_threads or len(self._recording.passes) > 1 or script.early_steps.are_wanted:
            return False
        return CAN_SKIP_CALLEES or not script.compiles  # Otherwise Dynamo would compile its functions.

    def _enter_the_fast_path(self, tracker: StepTracker, alone: Optimizer | None) -> None:
        needed_step = self._recording.outbox.began_after + self._observers.next_needed_step()
        # The step before one that is timed or needed is seen in full too, since its end prepares for that.
        last_step = min(tracker.next_timed_step, needed_step) - 2
        if last_step <= tracker.clock.steps:
            return
        if alone is None:
            most_passes = max(group.usual_size for group in self._groups.values())
        else:
            most_passes = 1 if self.cleared.one_pass_is_usual else self._script.overdue_after
        self._phases.stop_awaiting_forward()
        self.fast_path.enter(tracker, alone, most_passes, last_step)
