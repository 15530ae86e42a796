"""What each moment of a script's training loop means for its steps. hooks.py tells it when they happen.

Every backward pass is counted, and its loss becomes part of a step or is checked for NaN by itself. Every
update is counted, and needs a pass before it. What breaks either rule goes into the process's account.
"""

from __future__ import annotations

import sys
import threading
import time
import weakref
from threading import get_ident
from typing import Any

from gputui.probe.inspection.inspector import Inspector
from gputui.probe.steps import tensors
from gputui.probe.steps.accumulation import divisor_of
from gputui.probe.steps.call_count import CallCount
from gputui.probe.steps.figures import Figures
from gputui.probe.steps.forward import ModuleCalls
from gputui.probe.steps.lengths import Lengths
from gputui.probe.steps.losses import BackwardCall, LossFinder, before_scaling
from gputui.probe.steps.optimizers import Optimizers, can_change_weights, updates_under_way
from gputui.probe.steps.passes import Grade, Passes
from gputui.probe.steps.phases import BetweenSteps, Marks
from gputui.probe.steps.reading import Capture, keep_losses, read_pass, tracker_on
from gputui.probe.steps.silent import WeightMark
from gputui.probe.steps.tracker import StepTracker
from gputui.probe.steps.updates import Habits, Updates
from gputui.probe.watcher import keep_for_ever, watcher
from gputui.protocol.notices import Topic
from gputui.protocol.series import Phase

_SEVERAL_THREADS = "Several threads train, and their steps are recorded in the order in which they ended."


class Loop:
    """Finds a script's backward passes and updates in the calls that the hooks report."""

    def __init__(self) -> None:
        self.capture: Capture | None = None
        """The CUDA graph that is being captured, if any."""
        self.habits = Habits()
        self.losses = LossFinder()
        self.calls = ModuleCalls()
        self.figures = Figures(self.calls)
        self._marks = Marks(self.habits, self.calls)
        self.forward, self.pauses = self._marks.forward, self._marks.pauses
        self._optimizers = Optimizers()
        self.inspector = Inspector(self._optimizers, self.calls)
        self._updates = Updates(self.habits, self._optimizers, self.losses, self.figures, self.forward)
        self._silent, self._clearing = self._updates.silent, self._updates.clearing
        self.between = BetweenSteps(self.habits, self._marks, self._updates, self.figures.batches)
        self.lengths = Lengths()
        self._call_count = CallCount(self.calls)
        self._pass_count = 0
        self._passes_at_update: dict[int, int] = {}
        """By each optimizer's id: the count of all passes when it last updated, or was made."""

    # Setting up

    def optimizer_made(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        self.inspector.optimizer_made(optimizer)
        self._updates.cached.look_again()
        self._updates.groups.pop(id(optimizer), None)
        self.lengths.model_changed()
        self.figures.counter.optimizer_made()
        # Before any training, a library may run one update only to create the optimizer's state.
        self._passes_at_update[id(optimizer)] = self._pass_count or -1
        watcher.optimizer_count, watcher.shortcut = len(self._optimizers.alive), None
        watcher.ready_at = time.perf_counter()

    def dynamo_starts(self, allows_shortcuts: bool) -> None:
        self.habits.allows_shortcuts, watcher.shortcut = allows_shortcuts, None
        self.calls.retire()
        if self.habits.saw_update and self._optimizers.alive:  # It may be about to compile the update.
            self.habits.saw_update = False
            self._look_at_gradients(watcher.passes.get(self._marks.thread or 0, Passes()))

    def after_fork(self) -> None:
        self.calls.forget_all()
        self.figures.counter.after_fork()
        keep_for_ever(self.inspector)
        self.inspector = Inspector(self._optimizers, self.calls)

    # Between steps

    def switched_to_eval(self, model: Any) -> None:
        self.inspector.switched_to_eval(model)
        self.between.switched_to_eval()

    def after_fetch(self, iterator: Any, batch: Any) -> None:
        self._marks.set(Phase.DATA, then=Phase.FORWARD)
        epoch = self.figures.batches.fetched(iterator, batch)
        if epoch.is_watched:
            self.inspector.fetched(epoch, iterator, batch)

    # Backward passes

    def before_backward(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """Says whether `after_backward` has anything to do. In most steps it has not."""
        tracker, watcher.shortcut, grade = watcher.tracker, None, Grade.LOSS
        is_usual = tracker and options.get("accumulate_grad") and not self.capture
        loss = self.losses.plain_scalar(arguments[0], arguments[1]) if is_usual else None
        if tracker and loss is not None and loss.device == watcher.device:
            kept = [tensors.keep(loss, 1.0, watcher.gpu)]
        else:
            call = BackwardCall(*arguments, **options)
            found = read_pass(call, self.losses, self.capture, has_optimizer=bool(self._optimizers.alive))
            if found is None or watcher.tracker is None:
                return False
            tracker, (grade, kept) = watcher.tracker, found
        if grade is Grade.LOSS and self.losses.is_plain:
            grade = self._updates.cached.grade_of(arguments[0], watcher.passes.current().grade)
        passes = self._add_pass(tracker, grade, kept)
        if grade is Grade.LOSS and self.losses.is_plain:
            passes.divisor = divisor_of(before_scaling(arguments[0][0]))
        in_closure = passes.update_depth > 0
        if self.figures.counter.is_listening:
            self.figures.counter.before_pass(BackwardCall(*arguments, **options), trains=grade.trains)
        if grade.trains and not self.inspector.free_steps():
            holds = self.figures.layout.keeps_gradients
            self.inspector.before_pass(BackwardCall(*arguments, **options), holds_the_weights=holds)
        if tracker.times_phases and grade.trains:
            self.pauses.training_goes_on()
            self._marks.set(Phase.FORWARD, then=Phase.BACKWARD)
        is_watched = tracker.times_phases or self._clearing.steps_to_watch > 0 or not self.habits.saw_update
        return (is_watched or in_closure) and grade.trains

    def after_backward(self) -> None:
        tracker = watcher.tracker
        if tracker is None or self.capture:
            return
        passes = watcher.passes.current()
        self._look_at_gradients(passes)
        if passes.update_depth:
            weight = self._optimizers.first_weight(passes.optimizer_id)
            passes.closure_mark = WeightMark.of(weight, passes.grade)
        if tracker.times_phases:
            self._marks.set(Phase.BACKWARD)
            tracker.clock.send_arrived()
        if not (self._optimizers.alive or passes.update_depth or self.habits.saw_update):
            if passes.grade >= Grade.WEIGHT_GRADIENT:
                self._updates.end(tracker, None)
        elif tracker.times_phases:
            self.forward.arm()

    def pass_compiled(self) -> None:
        """Notes that a pass of torch.func's has gone into a compiled graph, whose runs fire no hook."""
        if watcher.account:
            watcher.account.passes_at_compiling = watcher.account.passes

    def backward_failed(self) -> None:
        self._abandon(watcher.passes.current())

    def after_replay(self, capture: Capture) -> None:
        watcher.shortcut = None
        device = next((loss.values.device for _, losses in capture.passes for loss in losses), None)
        tracker = tracker_on(device) if device else watcher.tracker
        if self.capture:
            return
        for grade, losses in capture.passes:
            if tracker:
                self._add_pass(tracker, grade, keep_losses(grade, losses))
        if not self.habits.saw_update:
            self._look_at_gradients(watcher.passes.current())
        if optimizer := capture.optimizer and capture.optimizer():
            self._updated(optimizer)
        elif tracker and (capture.optimizer or not self._optimizers.alive):
            self._updates.end(tracker, None)

    def _add_pass(self, tracker: StepTracker, grade: Grade, losses: list[Any]) -> Passes:
        """Returns the passes of this thread."""
        thread = get_ident()
        if thread != self._marks.thread:
            self._change_thread(tracker, thread)
        passes = watcher.passes[thread]
        self._pass_count += 1
        (watcher.account or watcher.open_account()).passes += 1
        if passes.update_depth:
            self._check_update_depth(passes)
        if grade is Grade.ACTIVATIONS:
            tracker.check_only(losses)
            losses = []
        if not (self.habits.saw_update or passes.update_depth) and grade.trains:
            self._updates.end_if_silent(tracker)
        self._updates.has_fetched = False
        if passes.closure_mark and not passes.closure_repeats:
            weight = self._optimizers.first_weight(passes.optimizer_id)
            passes.closure_repeats = passes.closure_mark.differs_from(weight)
        if passes.closure_repeats:
            # A line search calls its closure again and again. The step's loss is the first, as in torch.
            tracker.check_only(losses)
            return passes
        if self.habits.saw_update and (passes.is_overdue or passes.count >= self.habits.overdue_after):
            self._look_into_overdue(passes)
        if passes.losses and grade.trains and self._gradients_are_telling:
            self._clearing.before_another_pass(passes)
        if outranked := passes.add(grade, losses):
            tracker.check_only(outranked)
        if self.figures.batches.epochs and grade.trains:
            self.figures.batches.used()
        if passes.count == 1 and grade.trains and not tracker.is_mid_round:
            self.lengths.look(self.figures.batches.epochs)
        return passes

    def _look_into_overdue(self, passes: Passes) -> None:
        """Passes with no update may be an evaluation's, whose gradients the script throws away."""
        self._silent.note_overdue_pass(is_first=not passes.is_overdue)
        passes.is_overdue = True
        is_telling = self._gradients_are_telling and passes.grade.trains
        if is_telling and all(weight.grad is None for weight in self._optimizers.weights()):
            self._abandon(passes)

    def _look_at_gradients(self, passes: Passes) -> None:
        # Reading a weight's `grad` while another thread replaces it can crash the process.
        if not self.habits.several_threads:
            self._clearing.after_pass(passes)
            if not self.habits.saw_update:
                self._silent.after_pass(passes.grade)

    @property
    def _gradients_are_telling(self) -> bool:
        """Whether they can be read, and their absence says something. A library may shard or move them."""
        return (
            self.losses.is_plain and self.figures.layout.keeps_gradients and not self.habits.several_threads
        )

    def _abandon(self, passes: Passes) -> None:
        """Drops passes that no update will use, as after an exception that the script catches."""
        losses, watcher.shortcut = passes.take(), None
        self.figures.batches.forget_used()
        self.figures.counter.forget_passes()
        if watcher.tracker:
            watcher.tracker.check_only(losses)

    # Updates

    def before_update(self, optimizer: Any) -> None:
        passes = watcher.passes[get_ident()]
        if passes.update_depth:
            self._check_update_depth(passes, entering=1)
        passes.update_depth += 1
        if passes.update_depth == 1:
            passes.optimizer_id = id(optimizer)
            if not self.capture:
                self.inspector.before_update(optimizer)
            self._marks.set(Phase.OTHER, then=Phase.OPTIMIZER)

    def after_update(self, optimizer: Any, skipped: bool = False) -> None:
        passes = watcher.passes[get_ident()]
        if not passes.update_depth:
            return
        # Count again if it is nested: the outer optimizer may have caught an inner one's exception.
        passes.update_depth = 0 if passes.update_depth == 1 else updates_under_way() - 1
        if passes.update_depth:
            return
        self.habits.had_a_closure = passes.closure_mark is not None
        passes.leave_update()
        if self.capture:
            self.habits.saw_update = True
            self.capture.optimizer = self.capture.optimizer or weakref.ref(optimizer)
        else:
            if watcher.tracker and watcher.tracker.times_phases:
                self._marks.set(Phase.OPTIMIZER)
            self._updated(optimizer, skipped)

    def after_scaler_step(self, optimizer: Any) -> None:
        """Ends a step that the scaler has skipped. After an overflow it never calls the optimizer."""
        if watcher.passes[get_ident()].count and not (self.capture or watcher.manual):
            self._updated(getattr(optimizer, "optimizer", optimizer), skipped=True)

    def gradients_clipped(self, limit: Any) -> None:
        if self.losses.scaler is not None and watcher.passes.current().is_mid_step:
            self.inspector.clipped(self.losses.scaler, limit)

    def before_settling(self) -> None:
        self.figures.say_if_uncountable()
        self.figures.counter.give_way()
        if watcher.tracker and not self.habits.saw_update:
            self._updates.end_if_silent(watcher.tracker)
            self._updates.end_held(watcher.tracker)
        self.pauses.training_has_ended()

    def after_settling(self, device_is_idle: bool) -> None:
        inspector, self.inspector = self.inspector, Inspector(self._optimizers, self.calls)
        if device_is_idle:
            account = watcher.open_account()
            account.nan_weights = inspector.has_bad_weights()
            if not watcher.manual:
                account.blind_updates += self._silent.count_missed()
        inspector.settle(may_wait=device_is_idle)

    def _check_update_depth(self, passes: Passes, entering: int = 0) -> None:
        """Finds out whether the update that was under way still is, or has raised."""
        passes.update_depth = max(updates_under_way() - entering, 0)
        if not passes.update_depth:
            passes.leave_update()
            self._abandon(passes)

    def _updated(self, optimizer: Any, skipped: bool = False) -> None:
        key, tracker, watcher.shortcut = id(optimizer), watcher.tracker, None
        saw_a_pass = self._passes_at_update.get(key) != self._pass_count or watcher.passes.current().count
        self._passes_at_update[key] = self._pass_count
        if tracker and saw_a_pass:
            self.inspector.after_update(optimizer, skipped=skipped)
        if watcher.manual:
            return
        if not self._pass_count:
            self.inspector.update_without_a_pass(optimizer)
        if not saw_a_pass and can_change_weights(optimizer):
            watcher.open_account().blind_updates += 1
        if watcher.account:
            watcher.account.updates += 1
        if tracker:
            free_steps = self.inspector.free_steps() - 1
            self._call_count.before_a_step_ends(tracker)
            self._updates.end(tracker, optimizer, skipped=skipped, hooked=True, free_steps=free_steps)
            self._call_count.after_an_update(tracker, watcher.steps_made)

    def _change_thread(self, tracker: StepTracker, thread: int) -> None:
        """Notices threads that train side by side. Their optimizers do not take turns in one step."""
        tracker.end_round()
        if self._marks.thread in sys._current_frames() and not self.habits.several_threads:
            self.habits.several_threads = True
            self.inspector.turn_off()  # It reads gradients, which another thread may be replacing.
            watcher.notice(Topic.SEVERAL_TRAINERS, _SEVERAL_THREADS)
        if thread != threading.main_thread().ident:
            watcher.watch_threads()
        self._marks.thread = thread
