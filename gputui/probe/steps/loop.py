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

import torch

from gputui.probe import link
from gputui.probe.device import describe_weights
from gputui.probe.failure import is_from_a_signal_handler
from gputui.probe.steps import tensors
from gputui.probe.steps.batches import Batches
from gputui.probe.steps.forward import ForwardWatch
from gputui.probe.steps.layout import Layout
from gputui.probe.steps.losses import BackwardCall, Loss, LossFinder
from gputui.probe.steps.optimizers import Optimizers, can_change_weights, updates_under_way
from gputui.probe.steps.passes import Grade, Passes
from gputui.probe.steps.shortcut import Shortcut
from gputui.probe.steps.silent import SilentUpdates
from gputui.probe.steps.tracker import StepTracker
from gputui.probe.watcher import guarded, watcher
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.series import Phase, StepSeries

_SEVERAL_THREADS = "Several threads train, and their steps are recorded in the order in which they ended."


class Capture:
    """What a CUDA graph holds. Its replays fire no hook, and leave their losses in these tensors."""

    def __init__(self) -> None:
        self.passes: list[tuple[Grade, list[Loss]]] = []
        self.optimizer: weakref.ref[Any] | None = None


class Loop:
    """Finds a script's backward passes and updates in the calls that the hooks report."""

    def __init__(self) -> None:
        self.capture: Capture | None = None
        """The CUDA graph that is being captured, if any."""
        self.compiles = False
        """Whether the script has used Dynamo."""
        self.wants_after_backward = False
        """False in most steps, which saves a call."""
        self.losses = LossFinder()
        self.layout = Layout()
        self.batches = Batches()
        self.forward = ForwardWatch(guarded(lambda: self._mark(Phase.OTHER, then=Phase.FORWARD)))
        self._optimizers = Optimizers()
        self._silent = SilentUpdates(self._optimizers.first_weight)
        self._saw_update = False
        """Whether an optimizer's hook has fired. Until then, a changed weight shows an update."""
        self._pass_count = 0
        self._passes_at_update: dict[int, int] = {}
        """By each optimizer's id: the count of all passes when it last updated, or was made."""
        self._overdue_after = 2
        """More passes than this with no update are not the script's usual accumulation."""
        self._thread: int | None = None
        """The thread of the latest pass."""
        self._updater: int | None = None
        """The thread that ended the latest step."""
        self._several_threads = False
        self._said_uncountable = False

    # Setting up

    def optimizer_made(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        # Before any training, a library may run one update only to create the optimizer's state.
        self._passes_at_update[id(optimizer)] = self._pass_count or -1
        watcher.optimizer_count, watcher.shortcut = len(self._optimizers.alive), None
        watcher.ready_at = time.perf_counter()

    def dynamo_starts(self) -> None:
        self.compiles = True
        self.forward.retire()

    # Data

    def before_fetch(self) -> None:
        tracker = watcher.tracker
        if tracker and get_ident() == self._thread and not self.capture:
            tracker.has_loader = True
            if not self._saw_update:
                self._end_silent_update(tracker)
            if tracker.times_phases:
                self._mark(Phase.OTHER, then=Phase.DATA)

    def after_fetch(self, iterator: Any, batch: Any) -> None:
        self._mark(Phase.DATA, then=Phase.FORWARD)
        self.batches.fetched(iterator, batch)

    # Backward passes

    def before_backward(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        call = BackwardCall(*arguments, **options)
        self.wants_after_backward, watcher.shortcut = False, None
        first = next((one for one in (*call.outputs, *call.inputs) if isinstance(one, torch.Tensor)), None)
        if self.losses.in_a_trial or (first is not None and not tensors.is_real(first)):
            return
        if not (call.accumulate_grad or watcher.tracker or self._optimizers.alive or call.is_for_parameters):
            return  # A process with no weights takes a derivative.
        tracker = None if self.capture else self._tracker_on(None if first is None else first.device)
        try:
            with torch._C._DisableFuncTorch():
                grade, losses = self.losses.find(call)
                kept = self._kept(grade, losses) if tracker else []
        except Exception as error:
            if is_from_a_signal_handler(error):
                raise
            watcher.open_account().unread_passes += 1
            grade, losses, kept = Grade.ACTIVATIONS, [], []
        if self.capture:
            # Holding a large tensor would keep the graph from using its memory again.
            if grade >= Grade.PER_SAMPLE or all(loss.values.numel() == 1 for loss in losses):
                self.capture.passes.append((grade, losses))
        elif tracker:
            if self.losses.shared_by and not (tracker.losses_are_shares or watcher.manual):
                tracker.losses_are_shares = True
                watcher.facts(Facts(loss_shared_by=self.losses.shared_by))
            self._add_pass(tracker, grade, kept)

    def after_backward(self) -> None:
        tracker = watcher.tracker
        if tracker is None or self.capture:
            return
        if not self._saw_update:
            self._silent.after_pass()
        if tracker.times_phases:
            self._mark(Phase.BACKWARD)
            tracker.clock.send_arrived()
        passes = watcher.passes.current()
        if not (self._optimizers.alive or passes.update_depth or self._saw_update):
            if passes.grade >= Grade.WEIGHT_GRADIENT:
                self._end_update(tracker, None)
        elif tracker.times_phases:
            self.forward.arm()

    def backward_failed(self) -> None:
        self._abandon(watcher.passes.current())

    def after_replay(self, capture: Capture) -> None:
        watcher.shortcut = None
        device = next((loss.values.device for _, losses in capture.passes for loss in losses), None)
        tracker = self._tracker_on(device) if device else watcher.tracker
        if self.capture:
            return
        for grade, losses in capture.passes:
            if tracker:
                self._add_pass(tracker, grade, self._kept(grade, losses), timed=False)
        if not self._saw_update:
            self._silent.after_pass()
        if optimizer := capture.optimizer and capture.optimizer():
            self._updated(optimizer)
        elif tracker and (capture.optimizer or not self._optimizers.alive):
            self._end_update(tracker, None)

    def _tracker_on(self, device: torch.device | None) -> StepTracker | None:
        tracker = watcher.tracker or watcher.start(device)
        if tracker and device and device.type != "cpu" and not watcher.on_gpu:
            return watcher.move(tracker, device)
        return tracker

    def _kept(self, grade: Grade, losses: list[Loss]) -> list[Any]:
        return [loss.kept(grade, watcher.device if watcher.on_gpu else None) for loss in losses]

    def _add_pass(self, tracker: StepTracker, grade: Grade, losses: list[Any], timed: bool = True) -> None:
        thread = get_ident()
        if thread != self._thread:
            self._thread = thread
            if thread != threading.main_thread().ident:
                watcher.watch_threads()
        passes = watcher.passes[thread]
        self._pass_count += 1
        (watcher.account or watcher.open_account()).passes += 1
        if passes.update_depth:
            self._check_update_depth(passes)
        if grade is Grade.ACTIVATIONS:
            tracker.check_only(losses)
            losses = []
        trains = grade >= Grade.WEIGHT_GRADIENT or grade is Grade.ACTIVATIONS
        if trains and not (self._saw_update or passes.update_depth):
            self._end_silent_update(tracker)
        if passes.update_depth and grade >= Grade.PER_SAMPLE:
            # A line search calls its closure again and again. The step's loss is the first, as in torch.
            passes.closure_calls += 1
        if passes.closure_calls > 1:
            tracker.check_only(losses)
        else:
            if outranked := passes.add(grade, losses):
                tracker.check_only(outranked)
            if trains:
                self.batches.used()
            if passes.count > self._overdue_after and self._saw_update:
                self._silent.note_overdue_pass(is_first=passes.count == self._overdue_after + 1)
        self.wants_after_backward = trains and (tracker.times_phases or not self._saw_update)
        if tracker.times_phases and trains and timed:
            self._mark(Phase.FORWARD, then=Phase.BACKWARD)

    def _abandon(self, passes: Passes) -> None:
        """Drops the passes of a step that an exception has cut short. The script may catch it, and go on."""
        losses, watcher.shortcut = passes.take(), None
        self.batches.take()
        if watcher.tracker:
            watcher.tracker.check_only(losses)

    # Updates

    def before_update(self, optimizer: Any) -> None:
        passes = watcher.passes[get_ident()]
        if passes.update_depth:
            self._check_update_depth(passes, entering=1)
        passes.update_depth += 1
        if passes.update_depth == 1 and watcher.tracker and watcher.tracker.times_phases:
            self._mark(Phase.OTHER, then=Phase.OPTIMIZER)

    def after_update(self, optimizer: Any, skipped: bool = False) -> None:
        passes = watcher.passes[get_ident()]
        if not passes.update_depth:
            return
        # Count again if it is nested: the outer optimizer may have caught an inner one's exception.
        passes.update_depth = 0 if passes.update_depth == 1 else updates_under_way() - 1
        if passes.update_depth:
            return
        passes.closure_calls = 0
        if self.capture:
            self._saw_update = True
            self.capture.optimizer = self.capture.optimizer or weakref.ref(optimizer)
        else:
            if watcher.tracker and watcher.tracker.times_phases:
                self._mark(Phase.OPTIMIZER)
            self._updated(optimizer, skipped)

    def after_scaler_step(self, optimizer: Any) -> None:
        """Ends a step that the scaler has skipped. After an overflow it never calls the optimizer."""
        if watcher.passes[get_ident()].count and not (self.capture or watcher.manual):
            self._updated(getattr(optimizer, "optimizer", optimizer), skipped=True)

    def before_settling(self) -> None:
        self._say_if_uncountable()
        if watcher.tracker and not self._saw_update:
            self._end_silent_update(watcher.tracker)
        if not watcher.manual:
            watcher.open_account().blind_updates += self._silent.count_missed()

    def _check_update_depth(self, passes: Passes, entering: int = 0) -> None:
        """Finds out whether the update that was under way still is, or has raised."""
        passes.update_depth = max(updates_under_way() - entering, 0)
        if not passes.update_depth:
            passes.closure_calls = 0
            self._abandon(passes)

    def _updated(self, optimizer: Any, skipped: bool = False) -> None:
        key, tracker, watcher.shortcut = id(optimizer), watcher.tracker, None
        saw_a_pass = self._passes_at_update.get(key) != self._pass_count or watcher.passes.current().count
        self._passes_at_update[key] = self._pass_count
        if watcher.manual:
            return
        if not saw_a_pass and can_change_weights(optimizer):
            watcher.open_account().blind_updates += 1
        if watcher.account:
            watcher.account.updates += 1
        if tracker:
            self._end_update(tracker, optimizer, skipped=skipped, hooked=True)

    def _end_silent_update(self, tracker: StepTracker) -> None:
        if watcher.passes.current().is_mid_step and self._silent.happened():
            watcher.open_account().updates += 1
            self._end_update(tracker, next(iter(self._optimizers.all()), None))

    def _end_update(
        self, tracker: StepTracker, optimizer: Any, skipped: bool = False, hooked: bool = False
    ) -> None:
        if watcher.manual:
            return
        passes = watcher.passes.for_update()
        if not passes.count:
            return
        self._saw_update = self._saw_update or hooked
        if passes.grade is Grade.UNREAD:
            watcher.open_account().unread_passes += passes.count
        elif passes.grade in (Grade.INPUT_GRADIENT, Grade.INNER_GRADIENT):
            self.batches.used()
        if not tracker.has_stepped:
            self._describe()
            self._overdue_after = 2 * passes.count + 2
        if (thread := get_ident()) != self._updater:
            self._change_updater(tracker, thread)
        key = 0 if self._several_threads else id(optimizer)
        alone = optimizer is None or self._several_threads or len(self._optimizers.alive) < 2
        if not alone:
            tracker.begin_update(key)
        self._add_values(tracker, optimizer, skipped, alone)
        is_usual = hooked and alone and passes.grade is Grade.LOSS and self.losses.is_plain
        tracker.end_update(key, passes.take(), alone)
        if tracker.times_phases:
            self.forward.arm()
            tracker.clock.begin(Phase.FORWARD)
        elif is_usual and len(watcher.passes) == 1 and watcher.account:
            self.forward.disarm()
            parts = (tracker, passes, watcher.account, self.losses, self.batches)
            watcher.shortcut = Shortcut(*parts, optimizer, watcher.device, self._overdue_after)

    def _add_values(self, tracker: StepTracker, optimizer: Any, skipped: bool, alone: bool) -> None:
        values = tracker.values
        if skipped:
            values[StepSeries.SKIPPED] = 1
        if samples := self.batches.take():
            values[StepSeries.SAMPLES] = values.get(StepSeries.SAMPLES, 0) + samples
        self._say_if_uncountable()
        if optimizer is not None and StepSeries.LR not in values:
            rate = optimizer.param_groups[0].get("lr")
            if isinstance(rate, (int, float)):
                values[StepSeries.LR] = rate
            elif isinstance(rate, torch.Tensor) and alone:
                gpu = watcher.device if watcher.on_gpu else None
                tracker.add_scalar(StepSeries.LR, tensors.keep_logged(rate, gpu))

    def _say_if_uncountable(self) -> None:
        if not (self.batches.countable or self._said_uncountable):
            self._said_uncountable = True
            watcher.facts(Facts(samples_unknown=True))

    def _change_updater(self, tracker: StepTracker, thread: int) -> None:
        """Notices threads that train side by side. Their optimizers do not take turns in one step."""
        tracker.end_round()
        if self._updater in sys._current_frames() and not self._several_threads:
            self._several_threads = True
            watcher.notice(Topic.SEVERAL_TRAINERS, _SEVERAL_THREADS)
        self._updater = thread

    def _describe(self) -> None:
        weights, layout = list(self._optimizers.weights()), self.layout
        facts = describe_weights(weights)._replace(item="samples")
        if not layout.holds_all_weights:
            facts = facts._replace(parameters=layout.parameters)
        if (world_size := link.rank_and_size()[1]) > 1:
            replicas = layout.count_replicas(world_size, self.batches.data_shards, weights)
            facts = facts._replace(replicas=replicas, replicas_unknown=replicas is None)
        watcher.facts(facts)

    def _mark(self, phase: Phase, then: str = "") -> None:
        tracker = watcher.tracker
        if not (tracker and tracker.times_phases) or self.capture or self._several_threads:
            return
        if get_ident() == self._thread:
            tracker.clock.mark(phase, then=then)
