"""The events that the core announces, and the base class of all that subscribe to them.

An observer subscribes to an event by overriding its method. It runs on the script's own thread, so it must
change nothing that the script can see, and must never make the host wait for the GPU. If it raises, it is
dropped with a notice, and all else goes on.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.recording import Recording
from gputui.probe.core.script import Script
from gputui.probe.core.script.batches import Epoch
from gputui.probe.core.steps.deferred import DeferredReads, Numbers
from gputui.probe.core.steps.scalars import keep_logged
from gputui.probe.core.steps.tracker import StepTracker
from gputui.protocol.series import StepSeries
from gputui.torch_private.core import LoaderIterator
from gputui.torch_tools.patching import Patches

NEVER = sys.maxsize
"""As the number of a step."""


class Turn(NamedTuple):
    """An update and the passes that it has used. With one optimizer that is a step; a GAN's step has two."""

    tracker: StepTracker
    """Its `values` are those of the step under way, by series."""
    optimizer: Optimizer | None
    is_alone: bool
    """Whether no other optimizer is known to take turns with it."""
    is_hooked: bool
    """False if no hook has told of the update, which was then noticed only after the next forward pass."""


class StepEvents:
    """These come only in the steps that are seen in full: see `Observer.next_needed_step`."""

    def pass_starts(self, backward: BackwardPass) -> None: ...

    def nested_pass_starts(self, backward: BackwardPass) -> None:
        """One inside the pass under way, as for a reentrant checkpoint. It may come on another thread."""

    def passes_dropped(self) -> None:
        """No update will use those since the last, as after an exception that the script has caught."""

    def update_starts(self, optimizer: Optimizer) -> None: ...

    def update_ended(self, optimizer: Optimizer, skipped: bool) -> None:
        """The gradients are still there. `skipped` says that a scaler has left the update out."""

    def update_without_a_pass(self, optimizer: Optimizer) -> None:
        """One that comes before the process's first backward pass."""

    def turn_ends(self, turn: Turn) -> None:
        """The last moment at which to `record` a value for its step."""

    def turn_ended(self, turn: Turn) -> None:
        """The step has ended too, unless `turn.tracker.is_mid_round`."""


class Events(StepEvents):
    """All the others always come."""

    def optimizer_made(self, optimizer: Optimizer) -> None: ...

    def compiling_starts(self) -> None:
        """Dynamo is at work. From the first time on, the calls of modules cannot be seen."""

    def loader_started(self, loader: DataLoader[Any], iterator: LoaderIterator) -> None: ...

    def batch_fetched(self, epoch: Epoch, iterator: LoaderIterator, batch: object) -> None: ...

    def loader_ended(self, iterator: LoaderIterator) -> None: ...

    def switched_to_eval(self, model: Module) -> None: ...

    def backward_called(self) -> None:
        """Before every backward pass, even on the fast path, so subscribing to it slows each step."""

    def only_losses_wanted(self) -> None:
        """From now on, anything more would distort a trial's times, or race with another training thread."""

    def training_ended(self, device_is_idle: bool) -> None:
        """The last chance to send. If the device is idle, all that `read_later` was given has come."""

    def forked(self) -> None:
        """This process is a new child, which must not touch CUDA."""

    # The first three steps or so of each new model, in which there is time for a close look

    def early_steps_begin(self) -> None: ...

    def early_pass_starts(self, backward: BackwardPass) -> None: ...

    def early_scaler_steps(self) -> None:
        """A GradScaler is about to unscale the gradients, and to update."""

    def early_update_ended(self, optimizer: Optimizer) -> None: ...

    def early_steps_end(self) -> None: ...


class ObserverContext(NamedTuple):
    recording: Recording
    script: Script
    patches: Patches
    reads: DeferredReads
    drop: Callable[[Exception | None], None]
    """Unsubscribes the observer. With an error, that gives a notice."""


class Observer(Events):
    is_per_training = False
    """Whether a new one takes over in a forked child, and for each task of a pool's worker."""

    def __init__(self, context: ObserverContext) -> None:
        self.recording = context.recording
        """Sends records: `facts`, `send` and `notice`."""
        self.script = context.script
        self.patches = context.patches
        """For hooks of its own. They fail with it, and are taken off with it."""
        self._context = context

    @property
    def step(self) -> int:
        """The step under way, counted from 1 in each training."""
        return self.recording.steps_made + 1

    def next_needed_step(self) -> int:
        """The next whose StepEvents it must get. Until then, short steps take the fast path, which has none.

        The default is every step, which makes the probe several times as dear. With NEVER it still gets the
        first 30 steps, all long ones, and about one a second of the others.
        """
        return self.step

    def stop(self) -> None:
        """Leaves the process as it was. It is called once the observer has been dropped, for any reason."""

    def unsubscribe(self) -> None:
        self._context.drop(None)

    def record(self, series: StepSeries, value: float | Tensor) -> None:
        """Gives the step under way a number, or a scalar on any device. Several in one step are added up."""
        if tracker := self.recording.tracker:
            self.recording.loop.leave_fast_path()
            tracker.add_scalar(
                series, keep_logged(value, self.recording.gpu) if isinstance(value, Tensor) else float(value)
            )

    def read_later(self, scalars: Mapping[int, Tensor], use: Callable[[Numbers], object]) -> None:
        """Gives `use` the scalars' numbers once they have reached the host, in the order of these calls."""
        self._context.reads.read(scalars, partial(self.patches.guard, use))

    def wait_for_reads(self) -> None:
        """Only for an idle device."""
        self._context.reads.deliver(wait=True)

    def watch_module_calls(self) -> bool:
        """Has `module_called` called for each, which is slow. Says whether they can be seen."""
        return self.script.module_calls.listen(self.module_called, self._context.drop)

    def ignore_module_calls(self) -> None:
        self.script.module_calls.forget(self.module_called)

    def module_called(self, module: Module, frame: FrameType) -> None:
        """`frame` is that of torch's own function that runs the call."""
