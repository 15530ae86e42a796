"""The calls that a script makes to its models between two backward passes, and the shapes of their inputs."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from gputui.probe.observers.flops.compiled import CompiledGraph, Sized
from gputui.probe.observers.flops.formulas import Flops, Uncountable
from gputui.probe.observers.flops.inputs import Identity, tensors_in
from gputui.probe.observers.flops.observer import OperatorLog
from gputui.probe.observers.flops.signs import Lookup
from gputui.torch_tools import modules

next_node = torch._C._autograd._get_sequence_nr
"""The number that this thread's next autograd node will get."""

_CALL, _WRAPPED_CALL = nn.Module._call_impl.__code__, nn.Module._wrapped_call_impl.__code__
_OVER_SEQUENCES = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_NOTED = (nn.Embedding, _ConvNd, *_OVER_SEQUENCES)
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features")
_MOST_CALLS = 5_000
_MOST_INPUTS = 8
_MOST_DETAILED_CALLS = 32
_MOST_OBSERVED_CALLS = 32
_MOST_NOTED_ACTIONS = 16
_MOST_MODELS = 1_000


class Model:
    """What is known of a module that a script calls itself, or of the weights of a compiled graph."""

    def __init__(self, holder: Any, weights: Sequence[Any], layers: Sequence[nn.Module] = ()) -> None:
        self.key = id(holder)
        # A weak reference to a weight would make `torch.utils.swap_tensors` raise.
        self.module = weakref.ref(holder) if layers else None
        self.is_trained = False
        self.weights = set(map(id, weights))
        self.matrices = {id(weight) for weight in weights if weight.dim() > 1}
        self.mixes_positions = any(
            isinstance(one, (nn.Conv1d, *_OVER_SEQUENCES)) or "Attention" in type(one).__name__
            for one in layers
        )

    def count_frozen(self) -> int:
        module = self.module() if self.module else None
        layers = () if module is None else modules.parts_of(module)
        return sum(not one.requires_grad for layer in layers for one in modules.own_weights(layer).values())


@dataclass(eq=False)
class ModelCall:
    """One call of a model. The autograd nodes from `first_node` up to `end_node` were made by it."""

    model: Model
    has_grad: bool
    is_training: bool
    shape: tuple[int, ...]
    """That of its main input, or empty if it has none."""
    first_node: int
    end_node: int | None = None
    takes_ids: bool = False
    continues_a_graph: bool = False
    """Whether its input needs a gradient."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """Those of all its inputs."""
    inputs: Sequence[Identity] = ()
    """Empty unless it starts a graph."""
    lookups: list[Lookup] = field(default_factory=list)
    batch: int | None = None
    """The size of the batch, as the first layer over sequences has seen it."""
    compiled: Sized | None = None
    uncountable: str | None = None
    observed: Flops | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.shape else 0

    @property
    def rows(self) -> int | None:
        """How many samples it was given, where that is clear."""
        shape, batch = self.shape, self.batch
        if len(shape) < 2:
            return shape[0] if shape and self.takes_ids and not self.model.mixes_positions else None
        if batch is None or batch == shape[0]:
            return shape[0]
        if batch == shape[1]:
            return batch
        return shape[0] if shape[0] and batch % shape[0] == 0 else None


class CallLog:
    def __init__(self) -> None:
        self.thread: int | None = None
        self.to_observe: set[tuple[Model, bool]] = set()
        """The models whose next calls, with or without gradients, are run under the observer."""
        self.has_observed = False
        self.observer = OperatorLog()
        self._calls: list[ModelCall] = []
        self._open: ModelCall | None = None
        self._is_complete = True
        self._observed_calls = self._calls_without_grad = 0
        self._models: dict[int, Model] = {}

    def take(self) -> list[ModelCall] | None:
        """The calls since the last time, or None if there were too many to keep."""
        self._close()
        calls, is_complete = self._calls, self._is_complete
        self._calls, self._is_complete = [], True
        self._observed_calls = self._calls_without_grad = 0
        return calls if is_complete else None

    def stop_observing(self) -> None:
        if get_ident() == self.thread:
            self.observer.cancel()

    def module_called(self, module: nn.Module, frame: FrameType) -> None:
        """`frame` is that of torch's own function that runs the call."""
        if get_ident() != self.thread or frame.f_code not in (_CALL, _WRAPPED_CALL):
            return
        outer = frame.f_back
        while outer and outer.f_code is not _CALL:
            outer = outer.f_back
        if outer and not (self._open and isinstance(module, _NOTED)):
            return
        if torch._C._current_graph_task_id() != -1:  # A checkpoint is running its block again.
            return
        if not outer and self._is_acting(module):
            self._close()
            return
        variables = frame.f_locals
        tensor = _main_input(variables["args"], variables["kwargs"])
        if not outer:
            self._begin(module, tensor, (variables["args"], variables["kwargs"]))
        if self._open and tensor is not None:
            self._note_layer(self._open, module, tuple(tensor.shape))

    def graph_called(self, graph: CompiledGraph, arguments: Sequence[Any]) -> ModelCall | None:
        has_grad = torch.is_grad_enabled()
        if get_ident() != self.thread or not (has_grad or graph.does_work):
            return None
        self._close()
        holder = arguments[graph.weights[0]] if graph.weights else graph
        model = self._known(holder) or self._add(Model(holder, [arguments[at] for at in graph.weights]))
        tensor = None if graph.first_input is None else arguments[graph.first_input]
        call = self._keep(model, tensor, tensor, is_training=True)
        call.compiled = sized = graph.at(arguments)
        call.lookups, call.batch, call.uncountable = sized.lookups, sized.batch, graph.uncountable
        return call

    def _is_acting(self, module: nn.Module) -> bool:
        """Whether it is one more of many calls in a rollout, which would cost too much to note."""
        if self._calls_without_grad < _MOST_NOTED_ACTIONS or torch.is_grad_enabled():
            return False
        model = self._known(module)
        return bool(model and model.is_trained and module.training)

    def _begin(self, module: nn.Module, tensor: torch.Tensor | None, inputs: Any) -> None:
        model = self._known(module)
        if model is None:
            layers = modules.parts_of(module)
            weights = [weight for layer in layers for weight in modules.own_weights(layer).values()]
            if not weights:  # A loss, a metric or an activation counts with the call before it.
                return
            model = self._add(Model(module, weights, layers))
        self._close()
        self._open = call = self._keep(model, tensor, inputs, is_training=module.training)
        if (model, call.has_grad) in self.to_observe and self._observed_calls < _MOST_OBSERVED_CALLS:
            self._observed_calls += 1
            self.has_observed |= self.observer.start()

    def _keep(
        self, model: Model, tensor: torch.Tensor | None, inputs: Any, *, is_training: bool
    ) -> ModelCall:
        shape = () if tensor is None else tuple(tensor.shape)
        call = ModelCall(model, torch.is_grad_enabled(), is_training, shape, next_node())
        if tensor is not None:
            call.takes_ids, call.continues_a_graph = not tensor.is_floating_point(), tensor.requires_grad
        if len(self._calls) < _MOST_DETAILED_CALLS:
            tensors = list(islice(tensors_in(inputs), _MOST_INPUTS))
            call.shapes = tuple(tuple(one.shape) for one in tensors)
            if call.has_grad and not call.continues_a_graph:
                call.inputs = [Identity(one) for one in tensors]
        if len(self._calls) >= _MOST_CALLS:
            dropped, self._calls = self._calls[: _MOST_CALLS // 2], self._calls[_MOST_CALLS // 2 :]
            self._is_complete &= not any(one.has_grad for one in dropped)
        self._calls.append(call)
        self._calls_without_grad = 0 if call.has_grad else self._calls_without_grad + 1
        return call

    def _note_layer(self, call: ModelCall, layer: nn.Module, shape: tuple[int, ...]) -> None:
        if isinstance(layer, nn.Embedding):
            # FSDP replaces the weight at each call, but tied tables are known only by theirs.
            weight = layer._parameters.get("weight")
            table = id(weight) if id(weight) in call.model.weights else id(layer)
            call.lookups.append(Lookup(table, layer.num_embeddings, layer.embedding_dim, shape))
        elif isinstance(layer, _ConvNd):
            if self.observer.is_on:
                self.observer.convolved(layer, shape)
        elif call.batch is None:
            if isinstance(layer, nn.RNNCellBase) and len(shape) == 2:
                call.batch = shape[0]
            elif isinstance(layer, _OVER_SEQUENCES) and len(shape) == 3:
                call.batch = shape[0 if layer.batch_first else 1]

    def _close(self) -> None:
        call, self._open = self._open, None
        if call is None:
            return
        call.end_node = next_node()
        if self.observer.is_on and get_ident() == self.thread:
            try:
                call.observed = self.observer.stop()
            except Uncountable as error:
                call.uncountable = str(error)

    def _known(self, holder: Any) -> Model | None:
        model = self._models.get(id(holder))
        return model if model and (model.module is None or model.module() is holder) else None

    def _add(self, model: Model) -> Model:
        if len(self._models) > _MOST_MODELS:
            self._models.clear()
        self._models[model.key] = model
        return model


def _main_input(arguments: Sequence[Any], options: Mapping[str, Any]) -> torch.Tensor | None:
    return _first_tensor((*arguments, options), depth=4)


def _first_tensor(value: Any, depth: int) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value if value.dim() and not value.is_nested else None
    if not depth or isinstance(value, nn.utils.rnn.PackedSequence):
        return None
    if isinstance(value, Mapping):
        value = [value[name] for name in _MAIN_INPUTS if name in value] + list(value.values())
    elif not isinstance(value, (list, tuple)) or _are_images(value):
        return None
    return next((found for one in value[:16] if (found := _first_tensor(one, depth - 1)) is not None), None)


def _are_images(values: Sequence[Any]) -> bool:
    """Whether it is a batch that has not been stacked, as a detector takes."""
    return isinstance(values, list) and all(
        isinstance(one, torch.Tensor) and one.dim() == 3 for one in values
    )
