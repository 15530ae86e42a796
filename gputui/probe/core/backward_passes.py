"""Follows a script's backward passes, and starts the recording at the first.

Every pass is counted, and its loss becomes part of a step or is checked for NaN by itself. One whose loss
cannot be read goes into the process's account.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

import torch

from gputui.probe.core.backward.accumulation import divisor_of
from gputui.probe.core.backward.losses import BackwardPass, Capture, Loss, LossFinder, before_scaling
from gputui.probe.core.backward.passes import BackwardKind, Passes
from gputui.probe.core.backward.unhooked_updates import WeightVersions
from gputui.probe.core.dispatcher import Dispatcher
from gputui.probe.core.pauses import Pauses
from gputui.probe.core.phases import Phases
from gputui.probe.core.recording import Recording
from gputui.probe.core.script import Script
from gputui.probe.core.steps import scalars
from gputui.probe.core.steps.readout import Scalar
from gputui.probe.core.steps.tracker import StepTracker
from gputui.probe.core.updates import Updates
from gputui.protocol.facts import Facts
from gputui.protocol.failures import reraise_if_the_scripts
from gputui.protocol.notices import Topic
from gputui.protocol.series import Phase
from gputui.torch_private.core import outside_torch_func, tracing_context
from gputui.torch_tools import tensors

_SEVERAL_THREADS = "Several threads train, and their steps are recorded in the order in which they ended."


class BackwardPasses:
    def __init__(
        self,
        recording: Recording,
        script: Script,
        losses: LossFinder,
        phases: Phases,
        pauses: Pauses,
        updates: Updates,
        observers: Dispatcher,
    ) -> None:
        self._recording, self._script, self._losses = recording, script, losses
        self._phases, self._pauses = phases, pauses
        self._updates, self._observers = updates, observers

    def starts(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """Takes the arguments of torch's engine. Says whether `ended` has anything to do, which is rare."""
        self._updates.fast_path.leave()
        backward = BackwardPass(*arguments, **options)
        found, tracker = self._read_plain(backward) or self._read(backward), self._recording.tracker
        if found is None or tracker is None:
            return False
        kind, losses = found
        if kind is BackwardKind.LOSS and self._losses.is_plain:
            kind = self._updates.cached.kind_of(backward.outputs, self._recording.passes.current().kind)
        passes = self._add(tracker, kind, losses)
        if kind is BackwardKind.LOSS and self._losses.is_plain:
            passes.divisor = divisor_of(before_scaling(backward.outputs[0]))
        backward.trains, backward.scaler = kind.trains, self._losses.scaler
        self._announce(backward)
        if not backward.trains:
            return False
        if tracker.times_phases:
            self._pauses.training_goes_on()
            self._phases.mark(Phase.FORWARD, then=Phase.BACKWARD)
            return True
        return (
            passes.update_depth > 0 or self._updates.cleared.steps_to_watch > 0 or not self._script.saw_update
        )

    def ended(self) -> None:
        tracker, script = self._recording.tracker, self._script
        if tracker is None or self._recording.capture:
            return
        passes = self._recording.passes.current()
        self.look_at_gradients(passes)
        if passes.update_depth:
            weight = script.optimizers.first_weight(passes.optimizer_id)
            passes.closure_mark = WeightVersions.of(weight, passes.kind)
        if tracker.times_phases:
            self._phases.mark(Phase.BACKWARD)
            tracker.clock.send_arrived()
        if not (script.optimizers.alive or passes.update_depth or script.saw_update):
            if passes.kind >= BackwardKind.WEIGHT_GRADIENT:
                self._updates.end_turn(tracker, None)
        elif tracker.times_phases:
            self._phases.await_forward()

    def failed(self) -> None:
        self._updates.drop(self._recording.passes.current())

    def nested_starts(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._observers.announce.nested_pass_starts(BackwardPass(*arguments, **options))

    def compiled(self) -> None:
        """Notes that a pass of torch.func's has gone into a compiled graph, whose runs fire no hook."""
        if account := self._recording.account:
            account.passes_at_compiling = account.passes

    def replayed(self, capture: Capture) -> None:
        """Takes the passes and the update that a CUDA graph has just run again."""
        self._updates.fast_path.leave()
        device = next((loss.values.device for _, losses in capture.passes for loss in losses), None)
        tracker = self._tracker_on(device) if device else self._recording.tracker
        if self._recording.capture:
            return
        for kind, losses in capture.passes:
            if tracker:
                self._add(tracker, kind, self._keep(kind, losses))
        if not self._script.saw_update:
            self.look_at_gradients(self._recording.passes.current())
        if optimizer := capture.optimizer and capture.optimizer():
            self._updates.count(optimizer)
        elif tracker and (capture.optimizer or not self._script.optimizers.alive):
            self._updates.end_turn(tracker, None)

    # Reading the loss

    def _read_plain(self, backward: BackwardPass) -> tuple[BackwardKind, list[Scalar]] | None:
        """`_read` with less work, for a scalar loss on the device that is being recorded."""
        recording = self._recording
        if not (recording.tracker and backward.accumulate_grad) or recording.capture:
            return None
        loss = self._losses.plain_scalar(backward.outputs, backward.gradients)
        if loss is None or loss.device != recording.device:
            return None
        return BackwardKind.LOSS, [scalars.keep(loss, 1.0, recording.gpu)]

    def _read(self, backward: BackwardPass) -> tuple[BackwardKind, list[Scalar]] | None:
        """The kind and the losses of any pass. None for one that is no training, or is being captured."""
        recording, finder, capture = self._recording, self._losses, self._recording.capture
        ends = (*backward.outputs, *backward.inputs)
        first = next((end for end in ends if isinstance(end, torch.Tensor)), None)
        # torch 2.6 does not say that it is compiling while it traces a graph's backward pass.
        if (
            finder.is_finding_shapes
            or tracing_context()
            or (first is not None and not tensors.is_real(first))
        ):
            return None
        has_weights = recording.tracker or self._script.optimizers.alive or backward.is_for_parameters
        if not (backward.accumulate_grad or has_weights):
            return None  # It only takes a derivative.
        tracker = None if capture else self._tracker_on(None if first is None else first.device)
        try:
            with outside_torch_func():
                kind, losses = finder.find(backward)
                kept = self._keep(kind, losses) if tracker else []
        except Exception as error:
            reraise_if_the_scripts(error)
            recording.open_account().unread_passes += 1
            kind, losses, kept = BackwardKind.ACTIVATIONS, [], []
        # Holding a large tensor would keep a graph from using its memory again.
        if capture and (kind >= BackwardKind.PER_SAMPLE or all(loss.values.numel() == 1 for loss in losses)):
            capture.passes.append((kind, losses))
        if tracker is None:
            return None
        if finder.shared_by and not (tracker.losses_are_shares or recording.manual):
            tracker.losses_are_shares = True
            recording.facts(Facts(loss_shared_by=finder.shared_by))
        return kind, kept

    def _tracker_on(self, device: torch.device | None) -> StepTracker | None:
        """The tracker, which this starts or moves to a GPU if need be."""
        recording = self._recording
        tracker = recording.tracker or recording.start(device)
        if tracker and device and device.type != "cpu" and not recording.gpu:
            return recording.move(tracker, device)
        return tracker

    def _keep(self, kind: BackwardKind, losses: list[Loss]) -> list[Scalar]:
        return [loss.kept(kind, self._recording.gpu) for loss in losses]

    # Counting the pass

    def _add(self, tracker: StepTracker, kind: BackwardKind, losses: list[Scalar]) -> Passes:
        """Returns the passes of this thread."""
        script, updates, thread = self._script, self._updates, threading.get_ident()
        if thread != script.thread:
            self._change_thread(tracker, thread)
        passes = self._recording.passes[thread]
        script.optimizers.pass_count += 1
        self._recording.open_account().passes += 1
        if passes.update_depth:
            updates.check_depth(passes)
        if kind is BackwardKind.ACTIVATIONS:
            tracker.check_only(losses)
            losses = []
        if not (script.saw_update or passes.update_depth) and kind.trains:
            updates.end_if_unhooked(tracker)
        updates.has_fetched = False
        if passes.closure_mark and not passes.closure_repeats:
            weight = script.optimizers.first_weight(passes.optimizer_id)
            passes.closure_repeats = passes.closure_mark.differs_from(weight)
        if passes.closure_repeats:
            # A line search calls its closure again and again. The step's loss is the first, as in torch.
            tracker.check_only(losses)
            return passes
        if script.saw_update and (passes.is_overdue or passes.count >= script.overdue_after):
            self._look_into_overdue(passes)
        if passes.losses and kind.trains and self._gradients_are_telling:
            updates.cleared.before_another_pass(passes)
        if outranked := passes.add(kind, losses):
            tracker.check_only(outranked)
        if script.batches.epochs and kind.trains:
            script.batches.used()
        return passes

    def _announce(self, backward: BackwardPass) -> None:
        announce, early, step = (
            self._observers.announce,
            self._script.early_steps,
            self._recording.steps_made + 1,
        )
        if backward.trains and early.are_due:
            early.begin(step)
            announce.early_steps_begin()
        elif backward.trains and early.are_on and early.are_over(step):
            early.are_on = False
            announce.early_steps_end()
        announce.pass_starts(backward)
        if backward.trains and early.are_on and early.takes_pass(step):
            announce.early_pass_starts(backward)
        self._observers.reads.deliver()

    def _look_into_overdue(self, passes: Passes) -> None:
        """Passes with no update may be an evaluation's, whose gradients the script throws away."""
        self._updates.unhooked.note_overdue_pass(is_first=not passes.is_overdue)
        passes.is_overdue = True
        is_telling = self._gradients_are_telling and passes.kind.trains
        if is_telling and all(weight.grad is None for weight in self._script.optimizers.weights()):
            self._updates.drop(passes)

    def look_at_gradients(self, passes: Passes) -> None:
        # Reading a weight's `grad` while another thread replaces it can crash the process.
        if not self._script.several_threads:
            self._updates.cleared.after_pass(passes)
            if not self._script.saw_update:
                self._updates.unhooked.after_pass(passes.kind)

    @property
    def _gradients_are_telling(self) -> bool:
        """Whether they can be read, and their absence says something. A library may shard or move them."""
        script = self._script
        return self._losses.is_plain and script.layout.keeps_gradients and not script.several_threads

    def _change_thread(self, tracker: StepTracker, thread: int) -> None:
        """Notices threads that train side by side. Their optimizers do not take turns in one step."""
        script = self._script
        tracker.end_round()
        if script.thread in sys._current_frames() and not script.several_threads:
            script.several_threads = True
            self._observers.want_only_losses()
            self._recording.notice(Topic.SEVERAL_TRAINERS, _SEVERAL_THREADS)
        if thread != threading.main_thread().ident:
            self._recording.watch_threads()
        script.thread = thread
