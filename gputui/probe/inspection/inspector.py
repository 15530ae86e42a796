"""Decides which steps are looked into, and hands each look what it needs.

It is in one of three states:

- close: for the first steps of a new optimizer, the graph of each pass and every update are looked into.
- waiting: every update is looked at, until a weight has changed and no model is in doubt over its mode.
- far: the weights and the gradients are checked at ever longer intervals, and the steps between them take
  the shortcut.
"""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gputui.probe import failure, memory
from gputui.probe.graph import Graph
from gputui.probe.inspection.clipping import Clipping
from gputui.probe.inspection.data import DataWatch
from gputui.probe.inspection.eval_mode import EvalMode
from gputui.probe.inspection.gradients import StaleGradients
from gputui.probe.inspection.later import Later, Numbers
from gputui.probe.inspection.learning import LearningWatch
from gputui.probe.inspection.loss_graph import LossGraph
from gputui.probe.inspection.mistakes import Mistakes
from gputui.probe.inspection.replicas import Replicas
from gputui.probe.inspection.strays import StrayWeights
from gputui.probe.steps.batches import Epoch
from gputui.probe.steps.forward import ModuleCalls
from gputui.probe.steps.losses import BackwardCall
from gputui.probe.steps.optimizers import Optimizers, can_change_weights, trained_weights, weights_of
from gputui.probe.watcher import watcher
from gputui.protocol import frames
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic

_CLOSE_UPDATES = 3
_CLOSE_STEPS = 20
"""An optimizer that takes its turns rarely, or never, is waited for so long."""
_PASSES_IN_A_STEP = 8
_MOST_MODELS = 10
"""A script that keeps making optimizers is looked into so many times."""
_CHECK_EVERY_S = 10.0
_MOST_MEMORY_SCANS = 4
_LEAST_IDLE_UPDATES = 20
"""Updates with no pass before them are looked at only from this count on. A library may well make a few."""

Method = TypeVar("Method", bound=Callable[..., None])


def _optional(method: Method) -> Method:
    """An error in it ends the inspection, and leaves the rest of the probe at work."""

    @functools.wraps(method)
    def call(self: Inspector, *arguments: Any, **options: Any) -> None:
        if self.is_off:
            return
        try:
            method(self, *arguments, **options)
        except Exception as error:
            if failure.is_from_a_signal_handler(error):
                raise
            self.turn_off()
            words = f"The search for silent mistakes gave up: {failure.one_line(error)}."
            watcher.notice(Topic.NO_INSPECTION, words)

    return cast(Method, call)


class Inspector:
    def __init__(self, optimizers: Optimizers, calls: ModuleCalls) -> None:
        self.is_off = False
        self.is_close = False
        self._optimizers = optimizers
        mistakes, later = Mistakes(), Later()
        self._later = later
        self.learning = LearningWatch(later)
        self.clipping = Clipping(mistakes)
        self._data = DataWatch(mistakes)
        self._eval_mode = EvalMode(mistakes, calls)
        self._gradients = StaleGradients(mistakes, later)
        self._loss_graph = LossGraph(mistakes)
        self._replicas = Replicas(later, optimizers)
        self._strays = StrayWeights(mistakes, later, optimizers)
        self._earlier_steps: int | None = None
        """The steps that other processes had run under this rank."""
        self._has_new_optimizer = True
        self._models = 0
        self._measured: set[int] = set()
        """The optimizers after whose first update the memory was measured."""
        self._close_until = 0
        self._updates: Counter[int] = Counter()
        """How often each optimizer has updated, by its id."""
        self._begun: set[int] = set()
        """The optimizers whose weights have been seen before their first update."""
        self._step_of_the_last_pass = self._passes_in_the_step = 0
        self._idle_updates, self._idle_check = 0, _LEAST_IDLE_UPDATES
        self._check_step, self._checked_at = 2, time.monotonic()

    def free_steps(self) -> int:
        """How many of the next steps need no look."""
        if self.is_off:
            return 2**62
        is_waiting = self._eval_mode.switches or (self.learning.wants_gradients and self._optimizers.alive)
        if self.is_close or self._has_new_optimizer or is_waiting:
            return 0
        return max(min(self._check_step, self._replicas.next_step or self._check_step) - self._step, 0)

    def turn_off(self) -> None:
        self.is_off, self.is_close = True, False
        self._eval_mode.before_pass()
        self._loss_graph.close()
        self.learning.give_up()

    def optimizer_made(self, optimizer: Any) -> None:
        self._updates.pop(id(optimizer), None)
        self._begun.discard(id(optimizer))
        self._has_new_optimizer = self._models < _MOST_MODELS
        self._data.start_afresh()

    @_optional
    def fetched(self, epoch: Epoch, iterator: Any, batch: Any) -> None:
        self._data.fetched(epoch, iterator, batch)

    @_optional
    def model_called(self, inputs: Any) -> None:
        self._replicas.model_called(inputs)

    @_optional
    def switched_to_eval(self, model: Any) -> None:
        if self._optimizers.alive and self._eval_mode.switched(model, has_trained=bool(self._updates)):
            watcher.shortcut = None

    @_optional
    def clipped(self, scaler: Any, limit: Any) -> None:
        self.clipping.clipped(scaler, limit)

    @_optional
    def before_pass(self, call: BackwardCall, *, holds_the_weights: bool) -> None:
        """Where a library shards the weights, they are read only at an update, when all are in place."""
        step = self._step
        is_first = step != self._step_of_the_last_pass
        self._step_of_the_last_pass = step
        self._passes_in_the_step = 1 if is_first else self._passes_in_the_step + 1
        self.clipping.is_suspect = False
        self.learning.note_pass()
        self._eval_mode.before_pass()
        self._begin_or_end_the_close_look(step)
        if not holds_the_weights:
            self._replicas.stop()
        elif is_first:
            self._replicas.before_pass(step)
        if self.is_close and self._passes_in_the_step <= _PASSES_IN_A_STEP:
            graph = Graph(call.outputs)
            self._loss_graph.before_pass(graph)
            if holds_the_weights:
                self._look_into_the_graph(graph, call, step)
        elif is_first and holds_the_weights and not self._updates and self._optimizers.alive:
            self._look_at_weights(trained_weights(self._optimizers.weights()), step - 1)
        self._deliver()

    @_optional
    def before_update(self, optimizer: Any) -> None:
        self._begin(optimizer)

    @_optional
    def after_update(self, optimizer: Any, *, skipped: bool) -> None:
        key = id(optimizer)
        self._updates[key] += 1
        is_check_due = self._step >= self._check_step or time.monotonic() > self._checked_at + _CHECK_EVERY_S
        if self.free_steps() == 0 or is_check_due:
            weights = trained_weights(weights_of(optimizer))
            self.learning.note_update(optimizer)
            self._look_at_gradients(weights)
            self._look_at_weights(weights, self._step)
            self._eval_mode.after_update(weights)
        if self.is_close and key not in self._optimizers.alive:
            self._optimizers.add(optimizer)  # One that was copied or unpickled has never been made.
        if watcher.gpu and not skipped:
            self._measure_memory(optimizer)
        self._deliver()

    @_optional
    def update_without_a_pass(self, optimizer: Any) -> None:
        """Notes an update that comes before the process's first backward pass."""
        self._idle_updates += 1
        if self._idle_updates < _LEAST_IDLE_UPDATES:
            return
        is_due = self._idle_updates >= self._idle_check
        if self.learning.wants_weights and (is_due or can_change_weights(optimizer)):
            self._idle_check = self._idle_updates * 5 // 4
            self.learning.update_without_a_pass(trained_weights(weights_of(optimizer)), self._idle_updates)
        self._deliver()

    @_optional
    def settle(self, *, may_wait: bool) -> None:
        """Sends all that is known. With `may_wait` the device has caught up, and reading it costs nothing."""
        self._loss_graph.close()
        self._eval_mode.before_pass()
        if self._earlier_steps is None:
            return
        if may_wait:
            self._later.deliver(wait=True)
            weights = trained_weights(self._optimizers.weights())
            if weights and self.learning.wants_weights:
                self.learning.compare(weights, self._step - 1)
            self._later.deliver(wait=True)
        self.learning.send(final=True)

    def has_bad_weights(self) -> bool:
        """Whether a weight has turned NaN or inf. It waits for the device, so it is for the end."""
        self.learning.check_finite(trained_weights(self._optimizers.weights()), self._step - 1)
        self._later.deliver(wait=True)
        return bool(self.learning.not_finite)

    @property
    def _step(self) -> int:
        """The step under way, counted from this process's first."""
        if watcher.tracker is None:
            return 1
        if self._earlier_steps is None:
            self._earlier_steps = watcher.tracker.clock.steps
        return watcher.tracker.clock.steps - self._earlier_steps + 1

    def _begin_or_end_the_close_look(self, step: int) -> None:
        if self._has_new_optimizer:
            self._has_new_optimizer, self.is_close = False, True
            self._models += 1
            self._close_until = step + (_CLOSE_STEPS if self._optimizers.alive else _CLOSE_UPDATES)
            self._check_step = step + 1
            if line := frames.current_users():
                watcher.facts(Facts(backward_line=str(line)))
        elif self.is_close:
            alive = self._optimizers.alive
            is_done = alive and all(self._updates[key] >= _CLOSE_UPDATES for key in list(alive))
            if is_done or step >= self._close_until:
                self.is_close = False
                self._loss_graph.close()

    def _begin(self, optimizer: Any) -> None:
        if id(optimizer) not in self._begun and (self.is_close or self._has_new_optimizer):
            self._begun.add(id(optimizer))
            self.learning.begin(trained_weights(weights_of(optimizer)), self._step)

    def _look_into_the_graph(self, graph: Graph, call: BackwardCall, step: int) -> None:
        for optimizer in self._optimizers.all():
            self._begin(optimizer)
        weights = trained_weights(self._optimizers.weights())
        self.learning.note_structure(graph, weights)
        # An update that fires no hook shows only here.
        others = {
            key: one for key, one in graph.parameters.items() if key not in weights or not self._updates
        }
        if others and self.learning.wants_weights and self._passes_in_the_step == 1:
            self.learning.compare(others, step - 1)
        if call.accumulate_grad and not call.inputs:
            self._gradients.before_pass(graph)
            self._strays.before_pass(graph, step)

    def _look_at_gradients(self, weights: dict[int, Any]) -> None:
        keys, is_close = list(weights), self.is_close

        def use(sizes: Numbers) -> None:
            if is_close:
                self._gradients.updated(keys, sizes)

        if is_close:
            self._strays.after_update(weights)
        self.learning.look_at_gradients(weights, self._step, use)

    def _look_at_weights(self, weights: dict[int, Any], steps: int) -> None:
        if self.learning.wants_weights:
            self.learning.compare(weights, steps)
        now = time.monotonic()
        if steps >= self._check_step or now > self._checked_at + _CHECK_EVERY_S:
            self._check_step, self._checked_at = steps + max(steps // 8, 4), now
            self.learning.check_finite(weights, steps)

    def _measure_memory(self, optimizer: Any) -> None:
        """Once an optimizer has made its state, and while its gradients are still there."""
        if len(self._measured) < _MOST_MEMORY_SCANS and id(optimizer) not in self._measured:
            self._measured.add(id(optimizer))
            watcher.facts(memory.held_facts(watcher.gpu))

    def _deliver(self) -> None:
        if self._later.deliver():
            self.learning.send()
