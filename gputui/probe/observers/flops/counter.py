"""Decides which steps are counted, and gives them their tokens, samples and FLOPs.

In a step that is listened to, the calls of models are noted with the shapes of their inputs. That is cheap.
The first pass of each kind also has its graph read, which is not, so that step is left out of the timing.
Later passes of the kind are scaled from it, and a few are read to check that. No step that takes the
shortcut is listened to.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch._guards import TracingContext

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.observer import NEVER, Observer, ObserverContext, Turn
from gputui.probe.core.steps.tracker import WARMUP_STEPS
from gputui.probe.observers.flops.calls import CallLog, Model, ModelCall, next_node
from gputui.probe.observers.flops.compiled import CompiledGraph
from gputui.probe.observers.flops.formulas import Uncountable
from gputui.probe.observers.flops.nodes import Pass
from gputui.probe.observers.flops.planner import Kind, Planner, kind_of
from gputui.probe.observers.flops.plans import (
    PassCount,
    Shapes,
    Size,
    Span,
    have_same_inputs,
    outline_of,
    shapes_of,
    span_of,
)
from gputui.probe.observers.flops.scaling import Scaling
from gputui.probe.observers.flops.tally import (
    SeenPass,
    Tally,
    calls_beside,
    samples_in,
    tokens_in,
    without_evaluations,
)
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries
from gputui.torch_private.core import DYNAMO_TRACER
from gputui.torch_tools import modules
from gputui.torch_tools.patching import HookedCall, never_compiled
from gputui.torch_tools.profiler_lock import share_with_the_script

_MOST_OBSERVED_STEPS = 6
_MOST_TRIES = 100
"""The observer cannot run while the script has a profiler of its own."""
_MOST_PASSES = 4_096
_PASSES_COMPARED = 4
_VARYING_STEPS = 1_000
"""Where the steps differ in size, so many are all listened to before sampling takes over."""


class FlopCounter(Observer):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        share_with_the_script(self.patches, self.give_way)
        self.patches.when_imported(DYNAMO_TRACER, self._hook_dynamo)
        self._said_from_inputs = False
        self._steps_seen = 0
        self.is_listening = True
        self.reading: PassCount | None = None
        """The plan of the pass under way, if its graph has just been read."""
        self._log, self._tally = CallLog(), Tally()
        self._is_off = self._sees_modules = self._has_read = False
        self._planner = Planner()
        self._observed_steps = self._tries = self._steps = 0
        self._listen_until = 0
        self._passes: list[SeenPass | None] = []
        """Those since the last update. None is one that could not be counted."""
        self._counted: list[Span] = []
        self._size = Size()
        self._shapes: Shapes = ()
        self._node_at_last_pass = 0
        self._trained: set[int] = set()
        self._compiled_weights: set[int] = set()
        self._last_shapes: dict[Model, list[tuple[int, ...]]] = {}
        self._step: tuple[object, dict[StepSeries, float | None]] = None, {}
        """The values of the step under way, and its sums so far."""
        self._has_no_flops = self._has_missed_calls = self._varies_unseen = False
        self._has_looked_for_hidden_models = False

    def next_needed_step(self) -> int:
        return self.step if self.is_listening else NEVER

    def optimizer_made(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._steps:
            self._listen()

    def compiling_starts(self) -> None:
        self._sees_modules = False
        self.give_way()

    def training_ended(self, device_is_idle: bool) -> None:
        self.give_way()

    def give_way(self) -> None:
        self._log.stop_observing()

    def forked(self) -> None:
        self.stop_listening()
        self._steps = 0

    def only_losses_wanted(self) -> None:
        self._is_off = True
        self.stop_listening()

    def stop(self) -> None:
        self.stop_listening()
        if self.recording.tracker:
            self._say_uncountable("an error in the counter")

    def _hook_dynamo(self, module: Any) -> None:
        self.patches.listen(
            module.OutputGraph, "call_user_compiler", before=self._graph_traced, in_compiler=True
        )
        self.patches.wrap(module.OutputGraph, "install_global_unsafe", self._wrap_install)

    def _graph_traced(self, call: HookedCall) -> None:
        if not call.instance.export:
            call.instance._gputui_graph = CompiledGraph(call.argument(1, "gm"))

    def _wrap_install(self, original: Any) -> Any:
        def install_global_unsafe(output: Any, name: str, value: Any) -> Any:
            if name.startswith("__compiled_fn") and (graph := vars(output).pop("_gputui_graph", None)):
                value = self._counted_graph(value, graph)
            return original(output, name, value)

        return install_global_unsafe

    def _counted_graph(self, compiled: Any, graph: CompiledGraph) -> Any:
        """Wraps the function that Dynamo's bytecode calls. No guard looks at it, so nothing recompiles."""

        def run_graph(*arguments: Any, **options: Any) -> Any:
            call = self.patches.run(self.graph_called, graph, arguments) if self.is_listening else None
            result = compiled(*arguments, **options)
            if call:
                call.end_node = next_node()
            return result

        return functools.wraps(compiled)(never_compiled(run_graph))

    def graph_called(self, graph: CompiledGraph, arguments: Sequence[Any]) -> ModelCall | None:
        call = self._log.graph_called(graph, arguments)
        if call and not self._has_looked_for_hidden_models:
            self._compiled_weights.update(id(arguments[place]) for place in graph.weights)
        return call

    def pass_starts(self, backward: BackwardPass) -> None:
        call = backward
        trains = call.trains
        if (
            not self.is_listening or TracingContext.try_get()
        ):  # An older torch's compiler runs a pass on tensors that look real.
            return
        if (
            self._log.thread is None and not self.recording.manual
        ):  # A script with no optimizer shows itself only now.
            self._listen()
            self._passes.append(None)
            return
        if self.recording.manual or get_ident() != self._log.thread or len(self._passes) > _MOST_PASSES:
            self.stop_listening()
            return
        if call.create_graph and not call.accumulate_grad:  # Its products become nodes of the next pass.
            return
        trains = (
            trains and not self.recording.passes.current().closure_repeats
        )  # A line search has one batch.
        self.reading, calls = None, self._log.take()
        if calls is None or self._has_missed_calls:
            self._passes.append(None)
        else:
            self._passes.append(self._see(call, without_evaluations(calls), trains))
        self._node_at_last_pass = next_node()

    def nested_pass_starts(self, backward: BackwardPass) -> None:
        call = backward
        if self.reading and not self.reading.uncountable and not call.inputs:
            self.reading.add_nested(Pass(call.outputs))

    def passes_dropped(self) -> None:
        self._passes, self._counted, self.reading = [], [], None

    def turn_ends(self, turn: Turn) -> None:
        """Adds the passes of an update to the step under way, which gets a figure only if all have one."""
        tracker, alone, wants_samples = turn.tracker, turn.is_alone, not self.script.batches.has_counted
        if not tracker.has_stepped and self.script.layout.splits_the_model(
            list(self.script.optimizers.weights())
        ):
            self.only_losses_wanted()
        values, passes, self._passes, self.reading = tracker.values, self._passes, [], None
        if self._step[0] is not values:
            self._step = values, {}
        sums = self._step[1]
        seen = [one for one in passes if one] if self.is_listening and all(passes) else []
        trained_on = [one for one in seen if one.trains]
        tokens = None if self._varies_unseen else tokens_in(trained_on)
        counts = {StepSeries.FLOPS: self._flops(seen), StepSeries.TOKENS: tokens}
        if wants_samples:
            counts[StepSeries.SAMPLES] = samples_in(trained_on, alone=alone)
        for name, count in counts.items():
            if name not in sums:
                sums[name] = count
            elif name is StepSeries.FLOPS:
                earlier = sums[name]
                sums[name] = None if earlier is None or count is None else earlier + count
            elif sums[name] != count and any(one.used for one in trained_on):
                sums[name] = None  # Optimizers that take turns have to work on the same batch.
            if total := sums[name]:
                values[name] = round(total)
            else:
                values.pop(name, None)
        self._note_sizes(trained_on, has_loader=not wants_samples)
        if self._has_read or self._log.has_observed:
            # A later warm-up step would pass for the start of another model.
            values[StepSeries.WARMUP if self._steps < WARMUP_STEPS else StepSeries.PROFILED] = 1
            self._observed_steps += self._log.has_observed
            self._has_read = self._log.has_observed = False
        if wants_samples != self._said_from_inputs and StepSeries.SAMPLES in values:
            self._said_from_inputs = wants_samples
            self.recording.facts(Facts(samples_from_inputs=wants_samples))

    def turn_ended(self, turn: Turn) -> None:
        tracker, is_between_steps, is_late = turn.tracker, not turn.tracker.is_mid_round, not turn.is_hooked
        ended_steps = min(abs(tracker.clock.steps - self._steps_seen), 1)
        self._steps_seen = tracker.clock.steps
        self._steps += ended_steps
        if ended_steps:
            # A call that does not come again in the next step is an evaluation's, and is never observed.
            wanted, self._tally.wanted = self._tally.wanted, set()
            may_observe = self._observed_steps < _MOST_OBSERVED_STEPS and not self._has_no_flops
            self._tries += bool(wanted)
            self._log.to_observe = wanted if may_observe and self._tries < _MOST_TRIES else set()
        elif not self._steps:  # With several optimizers, step 1 is known to have ended only during step 2.
            self._log.to_observe |= self._tally.wanted
        if not is_between_steps:
            return
        self._counted = []
        is_due = tracker.times_phases or self._log.to_observe or self._steps < self._listen_until
        if is_due or self._has_missed_calls:
            self._has_missed_calls = is_late and not self.is_listening
            if not (is_late and self.is_listening):
                self._listen()
        elif self.is_listening:
            self.stop_listening()

    def _listen(self) -> None:
        if self._is_off:
            return
        self._log.take()
        self._log.thread, self._node_at_last_pass = get_ident(), next_node()
        self.is_listening, self._sees_modules = True, self.watch_module_calls()

    def stop_listening(self) -> None:
        self.is_listening = False
        self.ignore_module_calls()
        self._log.stop_observing()
        self._log.take()
        self.passes_dropped()

    def module_called(self, module: torch.nn.Module, frame: Any) -> None:
        self._log.module_called(module, frame)

    def _see(self, backward: BackwardPass, calls: list[ModelCall], trains: bool) -> SeenPass | None:
        with_grad = [call for call in calls if call.has_grad]
        found = self._plan(backward, with_grad)
        if found is None:
            return None
        plan, scaling = found
        used = plan.used(with_grad)
        beside = calls_beside(calls, used, self._trained)
        self._tally.note(calls)
        for call in used:
            call.model.is_trained = True
        self._counted += map(span_of, (*used, *(beside or ())))
        if used:  # A pass with no calls of its own works on the inputs of the one before.
            self._size, self._shapes = Size.of(used, plan.table), shapes_of(used)
        if was_read := plan is self.reading:
            plan.size, plan.shapes = self._size, self._shapes
        earlier = (one.used for one in self._passes[-_PASSES_COMPARED:] if one and one.trains)
        repeats = any(have_same_inputs(used, others) for others in earlier)
        return SeenPass(
            plan, with_grad, used, beside, self._size, self._shapes, scaling, was_read, trains, repeats
        )

    def _plan(
        self, backward: BackwardPass, calls: list[ModelCall]
    ) -> tuple[PassCount, Scaling | None] | None:
        """The plan for passes like this one, and the readings that its FLOPs come from."""
        planner, nodes = (
            self._planner,
            (next_node() - self._node_at_last_pass, not calls and len(self._passes)),
        )
        kind = kind_of(calls, len(backward.inputs), None if calls and self._sees_modules else nodes)
        known = planner.kinds.get(kind)
        if known is None:
            if not planner.may_read_new_kind(self._steps):
                return planner.stand_in(kind)
        elif not self._wants_check(kind, known.latest.used(calls)):
            return known.latest, known
        self._has_read = True
        self.reading = PassCount(Pass(backward.outputs, backward.inputs), calls, self._counted)
        if (
            known
            and not (calls or known.latest.size.values)
            and known.latest.backward != self.reading.backward
        ):
            self._varies_unseen = True
            self._say_uncountable("steps that differ, with no input that shows their size")
        self._trained |= self.reading.leaves
        return self.reading, planner.add(kind, self.reading, self._steps)

    def _wants_check(self, kind: Kind, used: list[ModelCall]) -> bool:
        is_all_compiled = used and all(call.compiled for call in used)
        if is_all_compiled and not self._planner.kinds[kind].latest.backward.total:
            return False
        if self._has_no_flops and self._steps >= WARMUP_STEPS:
            return False
        if any(call.observed is not None for call in used):  # The step is left out of the timing anyway.
            return True
        return self._planner.wants_check(kind, shapes_of(used) if used else self._shapes, self._steps)

    def _flops(self, passes: list[SeenPass]) -> float | None:
        if self._has_no_flops or not passes:
            return None
        try:
            if not self._sees_modules and self._steps == WARMUP_STEPS - 1:
                self._look_for_hidden_models(passes)
            counts = [self._tally.flops(one) for one in passes]
        except Uncountable as error:
            self._say_uncountable(str(error))
            return None
        return None if None in counts else sum(filter(None, counts))

    def _look_for_hidden_models(self, passes: list[SeenPass]) -> None:
        """Once Dynamo is at work, a frozen layer that runs outside its graphs cannot be seen."""
        self._has_looked_for_hidden_models = self._has_read = True
        seen = self._trained.union(self._compiled_weights, *(one.plan.leaves for one in passes))
        if has_others_that_could_run(seen, self.recording.device):
            raise Uncountable("a layer that may run without gradients beside compiled code")

    def _note_sizes(self, passes: list[SeenPass], *, has_loader: bool) -> None:
        if self._listen_until or not (passes and passes[0].used):
            return
        # A loader's last batch is short, and the loader tells of that by itself.
        used = passes[0].used
        shapes = outline_of(used, first_axis=1 if has_loader else 0)
        if self._last_shapes.setdefault(used[-1].model, shapes) != shapes:
            self._listen_until = self._steps + _VARYING_STEPS

    def _say_uncountable(self, reason: str) -> None:
        if not self._has_no_flops:
            self._has_no_flops = True
            self.recording.facts(Facts(flops_unknown=reason))


def has_others_that_could_run(seen: set[int], device: Any) -> bool:
    """Whether any module has a matrix on the device whose id is not among those seen."""
    weights = (weight for layer in modules.all_modules() for weight in modules.own_weights(layer).values())
    others = (one for one in weights if id(one) not in seen and not nn.parameter.is_lazy(one))
    return any(one.dim() > 1 and one.device == device for one in others)
