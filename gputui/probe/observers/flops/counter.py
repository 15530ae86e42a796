"""The observer that gives steps their FLOPs, tokens and samples.

It listens only to the steps whose phases are timed, or to all while their size varies. In those it notes the
calls of models with the shapes of their inputs, which is cheap.
"""

from __future__ import annotations

from collections.abc import Sequence
from threading import get_ident
from types import FrameType

from torch import Tensor, nn
from torch.optim import Optimizer

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.observer import NEVER, Observer, ObserverContext, Turn
from gputui.probe.core.steps.tracker import WARMUP_STEPS
from gputui.probe.observers.flops import batches
from gputui.probe.observers.flops.batches import TrainingPass
from gputui.probe.observers.flops.calls import CallLog, Model, ModelCall, matrices_of
from gputui.probe.observers.flops.compiled import CompiledGraph
from gputui.probe.observers.flops.dynamo_hooks import hook_dynamo
from gputui.probe.observers.flops.passes import PassCounter
from gputui.probe.transport.sender import StepValues
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries
from gputui.torch_private import flops as private
from gputui.torch_tools import modules
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.profiler_lock import share_with_the_script

_MOST_PASSES = 4_096
_VARYING_STEPS = 1_000
"""Where the steps differ in size, so many are all listened to before sampling takes over."""

Counts = dict[StepSeries, "float | None"]


class FlopCounter(Observer):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._passes = PassCounter()
        self._log = CallLog(self._passes.start_profile)
        self.is_listening = True
        self._sees_modules = False
        self._thread: int | None = None
        self._has_missed_calls = False
        self._listen_until = 0
        self._first_outlines: dict[tuple[int, Model], object] = {}
        self._flops: list[float | None] = []
        """Those of each pass since the last update. None is one that could not be counted."""
        self._training_passes: list[TrainingPass | None] = []
        self._step_values: object = None
        self._step_counts: Counts = {}
        """The sums of the step that has those values."""
        self._clock_steps = 0
        self._compiled_weights: set[int] | None = set()
        """None once the other weights have been looked for."""
        self._said_from_inputs = False
        self._said_uncountable = False
        share_with_the_script(self.patches, self._log.cancel_profile)
        hook_dynamo(self.patches, self)

    def next_needed_step(self) -> int:
        return self.step if self.is_listening else NEVER

    def optimizer_made(self, optimizer: Optimizer) -> None:
        if not self._passes.step:
            self._listen()

    def compiling_starts(self) -> None:
        self._sees_modules = False
        self._log.cancel_profile()

    def training_ended(self, device_is_idle: bool) -> None:
        self._log.cancel_profile()

    def forked(self) -> None:
        self._stop_listening()
        self._passes.step = 0

    def only_losses_wanted(self) -> None:
        self._said_uncountable = True
        self.unsubscribe()

    def stop(self) -> None:
        self._stop_listening()
        if self.recording.tracker:
            self._say_uncountable("an error in the counter")

    def module_called(self, module: nn.Module, frame: FrameType) -> None:
        if get_ident() == self._thread:
            self._log.module_called(module, frame)

    def graph_called(self, graph: CompiledGraph, arguments: Sequence[Tensor]) -> ModelCall | None:
        if get_ident() != self._thread:
            return None
        if self._compiled_weights is not None:
            self._compiled_weights.update(id(arguments[place]) for place in graph.weights)
        return self._log.graph_called(graph, arguments)

    def graph_captured(self, graph: CompiledGraph, arguments: Sequence[Tensor]) -> None:
        if own_work.echoes is not None:
            note = self._log.echo_of(graph, arguments)
            own_work.echoes.append(lambda: self.is_listening and self.patches.run(note))

    def pass_starts(self, backward: BackwardPass) -> None:
        # An older torch's compiler runs a pass on tensors that look real.
        if not self.is_listening or private.is_compiler_tracing():
            return
        if self._thread is None:  # A script with no optimizer shows itself only now.
            self._listen()
            self._has_missed_calls = True
        if self.recording.manual or get_ident() != self._thread or len(self._flops) > _MOST_PASSES:
            self._stop_listening()
        elif backward.accumulate_grad or not backward.create_graph:  # Or its products join the next graph.
            self._start_pass(backward)

    def nested_pass_starts(self, backward: BackwardPass) -> None:
        self._passes.read_graph(backward, is_nested=True)

    def passes_dropped(self) -> None:
        self._passes.forget_passes()
        self._start_turn()

    def turn_ends(self, turn: Turn) -> None:
        script, values = self.script, turn.tracker.values
        if not turn.tracker.has_stepped and script.layout.splits_the_model(list(script.optimizers.weights())):
            self.only_losses_wanted()
            return
        self._finish_pass()
        if self.is_listening and not self._sees_modules and self._passes.step >= WARMUP_STEPS - 1:
            self._look_for_hidden_layers()
        trained = [] if None in self._training_passes else list(filter(None, self._training_passes))
        has_calls = any(each.used for each in trained)
        # With no call to show a step's size, only the cost model can tell that it stays the same.
        is_size_known = has_calls or not self._passes.uncountable
        counts: Counts = {
            StepSeries.FLOPS: sum(filter(None, self._flops))
            if self._flops and None not in self._flops
            else None,
            StepSeries.TOKENS: batches.count_tokens(trained) if is_size_known else None,
        }
        if from_inputs := not script.batches.has_counted:
            counts[StepSeries.SAMPLES] = batches.count_samples(trained, optimizer_is_alone=turn.is_alone)
        self._add_to_step(values, counts, has_own_batch=has_calls)
        if trained and trained[0].used:
            self._notice_varying_sizes(turn, trained[0].used)
        self._start_turn()
        if self._passes.has_measured:
            self._passes.has_measured = False
            # A later warm-up step would pass for the start of another model.
            values[StepSeries.WARMUP if self._passes.step < WARMUP_STEPS else StepSeries.PROFILED] = 1
        if self._passes.uncountable:
            self._say_uncountable(self._passes.uncountable)
        if from_inputs != self._said_from_inputs and StepSeries.SAMPLES in values:
            self._said_from_inputs = from_inputs
            self.recording.facts(Facts(samples_from_inputs=from_inputs))

    def turn_ended(self, turn: Turn) -> None:
        if turn.tracker.clock.steps != self._clock_steps:
            self._clock_steps = turn.tracker.clock.steps
            self._passes.step += 1
        if turn.tracker.is_mid_round:
            return
        self._passes.forget_passes()
        is_due = turn.tracker.times_phases or self._passes.step < self._listen_until
        if (
            is_due or self._passes.wants_next_step or self._has_missed_calls
        ) and not own_work.times_plain_steps:
            # Where no hook has told of the update, the next forward pass may already have run.
            self._has_missed_calls = not (turn.is_hooked or self.is_listening)
            if turn.is_hooked or not self.is_listening:
                self._listen()
        elif self.is_listening:
            self._stop_listening()

    def _start_turn(self) -> None:
        self._flops = []
        self._training_passes = []
        self._log.batches.clear()

    def _listen(self) -> None:
        self._log.take()
        self._thread = get_ident()
        self._passes.forget_passes()
        self.is_listening = True
        self._sees_modules = self.watch_module_calls()

    def _stop_listening(self) -> None:
        self.is_listening = False
        self.ignore_module_calls()
        self._log.take()
        self.passes_dropped()

    def _start_pass(self, backward: BackwardPass) -> None:
        calls = self._log.take()
        self._finish_pass()
        structure = None if calls is None or self._has_missed_calls else self._passes.start(backward, calls)
        if calls is None or structure is None:
            self._flops.append(None)
            self._training_passes.append(None)
        elif backward.trains and not self.recording.passes.current().closure_repeats:  # Of a line search.
            with_grad = [call for call in calls if call.has_grad]
            self._training_passes.append(TrainingPass(structure, with_grad, structure.used(with_grad)))

    def _finish_pass(self) -> None:
        if self._passes.running:
            self._flops.append(self._passes.finish(self._passes.running))

    def _add_to_step(self, values: StepValues, counts: Counts, *, has_own_batch: bool) -> None:
        """A step gets a figure only if each of its turns has one."""
        if self._step_values is not values:
            self._step_values = values
            self._step_counts = {}
        for name, count in counts.items():
            total = self._step_counts.get(name, count)
            if name is StepSeries.FLOPS and name in self._step_counts:
                # A turn may have none, as that of SAC's temperature.
                total = None if total is None or count is None else total + count
            elif total != count and has_own_batch:
                total = None  # Optimizers that take turns have to work on the same batch.
            self._step_counts[name] = total
            if total:
                values[name] = round(total)
            else:
                values.pop(name, None)

    def _look_for_hidden_layers(self) -> None:
        """Once Dynamo is at work, a frozen layer that runs outside its graphs cannot be seen."""
        if self._compiled_weights is None:
            return
        seen, self._compiled_weights = self._passes.trained | self._compiled_weights, None
        self._passes.has_measured = True
        others = [matrix for matrix in matrices_of(modules.all_modules()) if id(matrix) not in seen]
        if any(matrix.device == self.recording.device for matrix in others):
            self._passes.give_up("a layer that may run without gradients beside compiled code")

    def _notice_varying_sizes(self, turn: Turn, used: list[ModelCall]) -> None:
        if self._listen_until:
            return
        # A loader's last batch is short, and the loader tells of that by itself.
        first_axis = 1 if self.script.batches.has_counted else 0
        few = used[: batches.MANY_CALLS]
        shapes = [shape[first_axis:] for call in few for shape in call.shapes]
        outline = len(used), shapes, [len(call.nodes) for call in few]
        # A GAN's two turns both end in its discriminator, and differ without varying.
        if self._first_outlines.setdefault((id(turn.optimizer), used[-1].model), outline) != outline:
            self._listen_until = self._passes.step + _VARYING_STEPS

    def _say_uncountable(self, reason: str) -> None:
        if not self._said_uncountable:
            self._said_uncountable = True
            self.recording.facts(Facts(flops_unknown=reason))
