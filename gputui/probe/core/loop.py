"""A script's training loop, as the probe follows it. hooks.py tells it what happens, and when.

It puts the core's parts together, and itself takes all that comes between two steps.
"""

from __future__ import annotations

import time
from threading import get_ident
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from gputui.probe.core import output
from gputui.probe.core.backward.losses import Capture, LossFinder
from gputui.probe.core.backward.passes import Passes
from gputui.probe.core.backward_passes import BackwardPasses
from gputui.probe.core.dispatcher import Dispatcher
from gputui.probe.core.pauses import Pauses
from gputui.probe.core.phases import Phases
from gputui.probe.core.recording import LoopCallbacks, Recording
from gputui.probe.core.script import Script
from gputui.probe.core.updates import Updates
from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.series import Phase
from gputui.torch_private.core import LoaderIterator
from gputui.torch_tools.patching import AnyFunction, Patches, is_traced, never_compiled


class Loop(LoopCallbacks):
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.script = script = Script()
        self.losses = losses = LossFinder()
        self.observers = observers = Dispatcher(recording, script)
        self._phases = phases = Phases(recording, script)
        self.pauses = Pauses(recording, phases, script.module_calls)
        self.updates = Updates(recording, script, losses, phases, observers)
        self.passes = BackwardPasses(recording, script, losses, phases, self.pauses, self.updates, observers)
        self.fast_path = self.updates.fast_path
        self.patches = Patches(recording.guard)
        """For the integrations that the verdict rests on. An error in one turns the probe off."""
        self.optional_patches = Patches(self._guard_optional)
        """For those that only read a script's own metrics, or time its pauses. An error gives a notice."""

    # Setting up

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.fast_path.leave()
        self.script.optimizers.add(optimizer)
        self.script.early_steps.optimizer_made(optimizer)
        self.updates.optimizer_made(optimizer)
        self.observers.announce.optimizer_made(optimizer)
        self.recording.optimizer_count = len(self.script.optimizers.alive)
        self.recording.ready_at = time.perf_counter()

    def compiling_starts(self) -> None:
        script = self.script
        self.fast_path.leave()
        script.compiles = True
        script.module_calls.retire()
        if script.saw_update and script.optimizers.alive:  # It may be about to compile the update.
            script.saw_update = False
            self.passes.look_at_gradients(self.recording.passes.get(script.thread or 0, Passes()))
        self.observers.announce.compiling_starts()

    def capture_starts(self) -> Capture:
        self.fast_path.leave()
        self.recording.capture = Capture()
        return self.recording.capture

    # Loaders and `eval()`. Each may be the first sign that a step has ended with no hook.

    def loader_starts(self) -> None:
        self._end_an_unhooked_step()
        self.pauses.loader_starts()

    def loader_started(self, loader: DataLoader[Any], iterator: LoaderIterator) -> None:
        self._phases.mark(Phase.DATA)
        self.observers.announce.loader_started(loader, iterator)

    def fetch_starts(self) -> None:
        tracker = self.recording.tracker
        if tracker and get_ident() == self.script.thread and not self.recording.capture:
            tracker.has_loader = self.updates.has_fetched = True
            if not self.script.saw_update:
                self.updates.end_if_unhooked(tracker)
            if tracker.times_phases:
                self._phases.mark(Phase.OTHER, then=Phase.DATA)
                self.pauses.fetches()

    def fetched(self, iterator: LoaderIterator, batch: object) -> None:
        if not self.fast_path.is_on:
            self._phases.mark(Phase.DATA, then=Phase.FORWARD)
        self.observers.announce.batch_fetched(self.script.batches.fetched(iterator, batch), iterator, batch)

    def loader_ended(self, iterator: LoaderIterator) -> None:
        self.script.batches.exhausted(iterator)
        self.pauses.loader_ended(is_the_trainings=self.script.batches.has_trained_on(iterator))
        self.observers.announce.loader_ended(iterator)

    def switched_to_eval(self, model: Module) -> None:
        self.observers.announce.switched_to_eval(model)
        self._end_an_unhooked_step()
        self.pauses.switched_to_eval()

    def _end_an_unhooked_step(self) -> None:
        if not self.script.saw_update and (tracker := self._phases.tracker()) and tracker.has_stepped:
            self.updates.end_if_unhooked(tracker)

    # What the script prints

    def watch_output(self) -> None:
        never_compiled(output.note, with_callees=True)
        output.watch(self.recording, self.patches.wrap, is_traced, self._printed)

    def _printed(self, text: str) -> None:
        if self.pauses.evaluation and self.pauses.is_a_result(text):
            self.optional_patches.run(self.pauses.result_is_printed)

    never_compiled(_printed, with_callees=True)

    # The recording's life

    def training_starts(self) -> None:
        self.watch_output()  # The script may have opened the streams anew.
        self.observers.send_failures()

    def training_ends(self) -> None:
        self.updates.say_if_samples_are_unknown()
        if (tracker := self.recording.tracker) and not self.script.saw_update:
            self.updates.end_if_unhooked(tracker)
            self.updates.end_held(tracker)
        self.pauses.training_has_ended()

    def training_ended(self, device_is_idle: bool) -> None:
        if device_is_idle:
            self.observers.reads.deliver(wait=True)
            if not self.recording.manual:
                self.recording.open_account().blind_updates += self.updates.unhooked.count_missed()
        self.observers.announce.training_ended(device_is_idle)
        self.observers.restart()

    def forked(self) -> None:
        self.fast_path.leave()
        self.script.module_calls.forget_all()
        self.observers.announce.forked()
        self.observers.restart()

    def leave_fast_path(self) -> None:
        self.fast_path.leave()

    def shut_down(self) -> None:
        """Takes off the hooks of all observers and integrations."""
        self.observers.drop_all()
        self.script.module_calls.forget_all()
        self.optional_patches.undo()
        self.patches.undo()

    def _guard_optional(self, function: AnyFunction, *arguments: object) -> Any:
        if self.recording.off:
            return None
        try:
            with self.recording.lock:
                return function(*arguments)
        except Exception as error:
            reraise_if_the_scripts(error)
            words = f"Some of the script's own metrics or its progress could not be read: {one_line(error)}."
            self.recording.outbox.complain(words)
            return None
