"""Notes the calls that a script makes to its models between two backward passes, and their inputs."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from types import FrameType

import torch
from torch import Tensor, nn

from gputui.probe.observers.flops.compiled import CompiledGraph, CompiledWork
from gputui.probe.observers.flops.formulas import Lookup, Shape
from gputui.probe.observers.flops.forward_profile import ForwardProfile
from gputui.torch_private import flops as private
from gputui.torch_tools import modules
from gputui.torch_tools.own_work import own_work

_OVER_SEQUENCES = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_NOTED_LAYERS = (nn.Embedding, private.Convolution, *_OVER_SEQUENCES)
_MAIN_INPUTS = ("input_ids", "inputs_embeds", "pixel_values", "input_values", "input_features")
_MOST_CALLS = 5_000
_MOST_DETAILED_CALLS = 32
_BATCHES_COMPARED = 4
_MOST_INPUTS = 8
_MOST_NOTED_ACTIONS = 16
_MOST_MODELS = 1_000


class Model:
    """A module that a script calls itself, or the weights of a compiled graph."""

    def __init__(self, weights: Sequence[Tensor], module: nn.Module | None = None) -> None:
        layers = [] if module is None else modules.parts_of(module)
        # Weights are kept by id, as a weak reference to one would make `torch.utils.swap_tensors` raise.
        self.weights = set(map(id, weights))
        self.matrices = set(map(id, matrices_of(layers)))
        self.module = None if module is None else weakref.ref(module)
        self.is_trained = False
        self.latest_calls: dict[bool, ModelCall] = {}
        """With gradients and without, the latest one that no speed-up has hidden."""
        self.is_hidden = False
        """Whether one has hidden its latest call."""
        self.mixes_positions = any(
            isinstance(layer, (nn.Conv1d, *_OVER_SEQUENCES)) or "Attention" in type(layer).__name__
            for layer in layers
        )

    def count_frozen_matrices(self) -> int:
        module = self.module() if self.module else None
        layers = [] if module is None else modules.parts_of(module)
        return sum(not matrix.requires_grad for matrix in matrices_of(layers))


def matrices_of(layers: Sequence[nn.Module]) -> list[Tensor]:
    """The weights that may be a factor of a product."""
    layers = [layer for layer in layers if not isinstance(layer, (nn.Embedding, nn.EmbeddingBag))]
    weights = (weight for layer in layers for weight in modules.own_weights(layer).values())
    return [weight for weight in weights if nn.parameter.is_lazy(weight) or weight.dim() > 1]


@dataclass(eq=False)
class ModelCall:
    """One call of a model. What the script computes after it, such as a loss, counts with an eager one."""

    model: Model
    has_grad: bool
    is_training: bool
    nodes: range
    """The numbers of the autograd nodes that it has made."""
    shape: Shape = ()
    """That of its main input."""
    takes_ids: bool = False
    continues_a_graph: bool = False
    """Whether its main input needs a gradient."""
    shapes: tuple[Shape, ...] = ()
    """Those of all its inputs."""
    repeats: list[ModelCall] = field(default_factory=list)
    """The model's earlier calls for this update that had the very same main input."""
    lookups: list[Lookup] = field(default_factory=list)
    batch: int | None = None
    """The size of the batch, as the first layer over sequences has seen it."""
    compiled: CompiledWork | None = None
    profile: ForwardProfile | None = None
    own_work_before: int = field(default_factory=lambda: own_work.count)
    is_hidden: bool = False
    """Whether a speed-up has replayed a part of it, or run extra passes during it. It cannot be measured."""

    def end(self) -> None:
        self.nodes = range(self.nodes.start, private.next_node_number())
        self.is_hidden = self.model.is_hidden = self.is_hidden or own_work.count != self.own_work_before
        earlier = self.model.latest_calls.get(self.has_grad)
        if not self.is_hidden:
            self.model.latest_calls[self.has_grad] = replace(self, repeats=[], profile=None)
        elif earlier and not self.compiled:
            # Its layers have had what they had then, at this call's sizes.
            sizes = dict(zip(earlier.shape, self.shape))
            self.batch = earlier.batch and sizes.get(earlier.batch, earlier.batch)
            self.lookups = [
                lookup._replace(
                    shape=self.shape
                    if lookup.shape == earlier.shape
                    else tuple(sizes.get(size, size) for size in lookup.shape)
                )
                for lookup in earlier.lookups
            ]

    @property
    def mixes_positions(self) -> bool:
        return self.compiled.mixes_positions if self.compiled else self.model.mixes_positions

    @property
    def rows(self) -> int | None:
        """How many samples it was given, where that is clear."""
        shape, batch = self.shape, self.batch
        if len(shape) < 2:
            return shape[0] if shape and self.takes_ids and not self.mixes_positions else None
        if batch is None or batch == shape[0]:
            return shape[0]
        if batch == shape[1]:
            return batch
        return shape[0] if shape[0] and batch % shape[0] == 0 else None


class CallLog:
    """Only the thread that trains may use it."""

    def __init__(self, start_profile: Callable[[ModelCall], ForwardProfile | None]) -> None:
        self._start_profile = start_profile
        self._calls: deque[ModelCall] = deque(maxlen=_MOST_CALLS)
        self._open: ModelCall | None = None
        self.batches: deque[tuple[ModelCall, weakref.ref[Tensor], Hashable]] = deque(maxlen=_BATCHES_COMPARED)
        """The latest main inputs. It keeps none alive, and an address would not do, as it is reused."""
        self._calls_without_grad = 0
        self._models: dict[int, Model] = {}
        self._compiled_models: dict[int, Model] = {}
        """By the address of a weight, which its stand-in in a capture shares."""

    def take(self) -> list[ModelCall] | None:
        """The calls since the last time, or None if there were too many to keep."""
        self._end_open_call()
        calls = list(self._calls)
        self._calls.clear()
        self._calls_without_grad = 0
        return None if len(calls) == _MOST_CALLS and calls[0].has_grad else _without_evaluations(calls)

    def cancel_profile(self) -> None:
        if self._open and self._open.profile and self._open.profile.stop():
            self._open.profile = None

    def module_called(self, module: nn.Module, frame: FrameType) -> None:
        """`frame` is that of torch's own function that runs the call."""
        if frame.f_code not in (private.MODULE_CALL, private.OUTER_MODULE_CALL):
            return
        outer = frame.f_back
        while outer and outer.f_code is not private.MODULE_CALL:
            outer = outer.f_back
        # A call inside an autograd function, such as a reentrant checkpoint, is that function's work.
        is_inner = outer is not None or private.is_in_autograd_function()
        if is_inner and not (self._open and isinstance(module, _NOTED_LAYERS)):
            return
        if private.is_in_backward():  # A checkpoint is running its block again.
            return
        if not is_inner and self._is_acting(module):
            self._end_open_call()
            return
        variables = frame.f_locals
        inputs = (*variables["args"], variables["kwargs"])
        main_input = _main_input(inputs)
        if not is_inner and (model := self._model_of(module)):
            self._open = call = self._add(model, main_input, inputs, is_training=module.training)
            call.profile = self._start_profile(call)
        if self._open and main_input is not None:
            _note_layer(self._open, module, tuple(main_input.shape))

    def graph_called(self, graph: CompiledGraph, arguments: Sequence[Tensor]) -> ModelCall | None:
        """The caller must end the call that is returned."""
        if private.is_in_backward() or not (torch.is_grad_enabled() or graph.does_work):
            return None
        key = id(arguments[graph.weights[0]] if graph.weights else graph)
        model = self._models.get(key) or self._remember(key, Model([arguments[at] for at in graph.weights]))
        main_input = None if graph.main_input is None else arguments[graph.main_input]
        self._compiled_models[_address_of(graph, arguments)] = model
        return self._add_compiled(model, main_input, graph.work_for(arguments))

    def echo_of(self, graph: CompiledGraph, arguments: Sequence[Tensor]) -> Callable[[], None]:
        """For a call that is being captured: a function that notes it again. It keeps none of its tensors."""
        key = _address_of(graph, arguments)
        work = graph.work_for(arguments)
        main_input = None if graph.main_input is None else arguments[graph.main_input].detach().to("meta")
        if private.is_in_backward() or not (torch.is_grad_enabled() or graph.does_work):
            return lambda: None

        def note() -> None:
            call = self._add_compiled(self._compiled_models.get(key) or Model([]), main_input, work)
            call.is_hidden = True

        return note

    def _add_compiled(self, model: Model, main_input: Tensor | None, work: CompiledWork) -> ModelCall:
        call = self._add(model, main_input, main_input, is_training=True)
        call.compiled, call.lookups, call.batch = work, work.lookups, work.batch
        return call

    def _is_acting(self, module: nn.Module) -> bool:
        """Whether it is one more of many calls in a rollout, which would cost too much to note."""
        if self._calls_without_grad < _MOST_NOTED_ACTIONS or torch.is_grad_enabled():
            return False
        model = self._models.get(id(module))
        return bool(model and model.is_trained and module.training)

    def _model_of(self, module: nn.Module) -> Model | None:
        """None for one without weights. A loss or an activation counts with the call before it."""
        model = self._models.get(id(module))
        if model and model.module and model.module() is module:
            return model
        layers = modules.parts_of(module)
        weights = [weight for layer in layers for weight in modules.own_weights(layer).values()]
        return self._remember(id(module), Model(weights, module)) if weights else None

    def _remember(self, key: int, model: Model) -> Model:
        if len(self._models) > _MOST_MODELS:
            self._models.clear()
            self._compiled_models.clear()
        self._models[key] = model
        return model

    def _add(self, model: Model, main_input: Tensor | None, inputs: object, is_training: bool) -> ModelCall:
        self._end_open_call()
        first_node = private.next_node_number()
        call = ModelCall(model, torch.is_grad_enabled(), is_training, range(first_node, first_node))
        if main_input is not None:
            call.shape = tuple(main_input.shape)
            call.takes_ids = not main_input.is_floating_point()
            call.continues_a_graph = main_input.requires_grad
        if len(self._calls) < _MOST_DETAILED_CALLS:
            call.shapes = tuple(tuple(tensor.shape) for tensor in islice(_tensors_in(inputs), _MOST_INPUTS))
            if main_input is not None and call.has_grad and not call.continues_a_graph:
                self._find_repeats(call, main_input)
        self._calls.append(call)
        self._calls_without_grad = 0 if call.has_grad else self._calls_without_grad + 1
        return call

    def _find_repeats(self, call: ModelCall, batch: Tensor) -> None:
        if found := private.place_in_memory(batch):
            base, place = found
            earlier = (other for other, held, at in self.batches if held() is base and at == place)
            call.repeats = [other for other in earlier if other.model is call.model]
            self.batches.append((call, weakref.ref(base), place))

    def _end_open_call(self) -> None:
        call, self._open = self._open, None
        if call:
            call.end()
            if call.profile and not call.profile.stop():
                call.profile = None


def _address_of(graph: CompiledGraph, arguments: Sequence[Tensor]) -> int:
    """That of its first weight, or its own id if it has none."""
    return arguments[graph.weights[0]].data_ptr() if graph.weights else id(graph)


def _without_evaluations(calls: list[ModelCall]) -> list[ModelCall]:
    """Drops the calls of a model in eval mode that is later called in training mode, and all before them."""
    training: set[Model] = set()
    for index in reversed(range(len(calls))):
        call = calls[index]
        if call.is_training and call.has_grad:
            training.add(call.model)
        elif not call.is_training and call.model in training:
            return calls[index + 1 :]
    return calls


def _note_layer(call: ModelCall, layer: nn.Module, shape: Shape) -> None:
    if isinstance(layer, nn.Embedding):
        # FSDP replaces the weight at each call, but tied tables are known only by theirs.
        weight = modules.own_weights(layer).get("weight")
        table = id(weight) if id(weight) in call.model.weights else id(layer)
        call.lookups.append(Lookup(table, layer.num_embeddings, layer.embedding_dim, shape))
    elif isinstance(layer, private.Convolution):
        if call.profile:
            call.profile.convolutions.append(layer)
    elif call.batch is None:
        if isinstance(layer, nn.RNNCellBase) and len(shape) == 2:
            call.batch = shape[0]
        elif isinstance(layer, _OVER_SEQUENCES) and len(shape) == 3:
            call.batch = shape[0 if layer.batch_first else 1]


def _tensors_in(value: object, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.dim() and not value.is_nested:
            yield value
    elif depth and isinstance(value, (Mapping, list, tuple)):
        for item in islice(value.values() if isinstance(value, Mapping) else value, 16):
            yield from _tensors_in(item, depth - 1)


def _main_input(value: object, depth: int = 4) -> Tensor | None:
    """The first tensor that may be a batch."""
    if isinstance(value, Tensor):
        return value if value.dim() and not value.is_nested else None
    if isinstance(value, Mapping):
        value = (*(value[name] for name in _MAIN_INPUTS if name in value), *value.values())
    if not depth or not isinstance(value, (list, tuple)) or _is_unstacked(value):
        return None
    found = (_main_input(item, depth - 1) for item in value[:16])
    return next((tensor for tensor in found if tensor is not None), None)


def _is_unstacked(batch: Sequence[object]) -> bool:
    """Whether it is a packed sequence, or a list of images as a detector takes."""
    if isinstance(batch, list):
        return all(isinstance(item, Tensor) and item.dim() == 3 for item in batch)
    return isinstance(batch, nn.utils.rnn.PackedSequence)
