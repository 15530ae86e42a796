"""`--profile nan`: where the first NaN or inf that harms the training arose.

Every torch call of the forward pass is noted, and every node of the backward pass. Nothing is blamed until it
has done harm, so neither a mask nor an overflow that a scaler skips is. There are three ways to do harm:

- a loss that is backpropagated is not finite. It is followed back through the forward pass.
- a weight stops being finite. If its gradients were finite the update is blamed, and else the backward pass.
- the gradients are not finite in so many passes that no loss scale can be the reason.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from gputui.after_import import after_import
from gputui.probe.core.script.optimizers import gradients_of, trained_weights, weights_of
from gputui.probe.observers.profiling import dataflow
from gputui.probe.observers.profiling.dataflow import BackwardFlow, Dataflow, TensorState
from gputui.probe.observers.profiling.torch_tool import WholeRunTool
from gputui.probe.transport.sender import Send
from gputui.protocol import frames
from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.mistakes import NanPlace
from gputui.protocol.requests import ProfileOptions
from gputui.torch_private import profiling as private
from gputui.torch_tools import summaries
from gputui.torch_tools.graph import Graph, Node, operation
from gputui.torch_tools.modules import Models
from gputui.torch_tools.process import in_data_worker

_BAD_STEPS_IN_A_ROW = 20
"""By then a scaler has gone from 65,536 to below 1."""
_PASSES = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_READS = {"item", "isnan", "isfinite", "__float__", "__format__", "tolist"}
_REFUSALS = {"binary_cross_entropy", "multinomial", "bernoulli", "__format__", "__repr__"}
"""These raise on a NaN before any backward pass, or show it in the message of an error."""
_UNTRACED = {
    "size",
    "dim",
    "numel",
    "__len__",
    "__set__",
    "empty",
    "empty_like",
    "new_empty",
    "empty_strided",
}
_TRACED_PROPERTIES = {"T", "mT", "data"}


class _Blame(NamedTuple):
    """The fields of an `origin` record."""

    step: int
    where: NanPlace
    module: str | None
    line: str | None
    operation: str | None
    value: float


class _Calls(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(function, args, kwargs or {})


class FirstNan(WholeRunTool):
    kind = "nan"

    def __init__(self, options: ProfileOptions, send: Send) -> None:
        super().__init__(options, send)
        self._is_on = True
        self._has_begun = self._has_passed = self._is_in_an_update = self._has_updated = False
        self._flow = Dataflow()
        self._began_bad: set[int] | None = None
        """The weights that were not finite from the start, such as a mask."""
        self._in_the_gradients: _Blame | None = None
        self._bad_steps: dict[int, _Blame] = {}
        """The latest steps whose gradients were not finite, with none between them whose were."""
        self._step_of_the_update = 0
        """By the end of an update, the probe has gone on to the next step."""
        self._in_a_read_value: _Blame | None = None
        """For a NaN that the script has looked at, and may never have backpropagated."""
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(lambda optimizer, *_: self._safely(self._after_update, optimizer))
        after_import(private.DYNAMO, _never_compile)
        _Calls(self._handle).__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        self._is_on = False
        self._flow.forget()

    def run_ends(self) -> None:
        if self._is_on and self._in_a_read_value:
            self._report(self._in_a_read_value)
        elif self._is_on and not self._has_passed:
            self._say_why_not("it saw no backward pass in the thread that imported torch")
        elif self._is_on:
            self._send("profile", kind=self.kind, first_step=1, steps=self.step - 1)

    # The forward pass

    def _handle(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if name not in _TRACED_PROPERTIES:
                return function(*args, **kwargs)
        if not self._is_on or name in _UNTRACED or self._is_out_of_bounds():
            return function(*args, **kwargs)
        if function in _PASSES:
            return self._run_pass(function, args, kwargs)
        if not self._has_begun:  # Until something has a graph, the script is only setting up.
            result = function(*args, **kwargs)
            if torch.is_grad_enabled() and isinstance(result, torch.Tensor) and dataflow.has_graph(result):
                self._safely(self._begin, name, args, result)
            return result
        before = self._safely(self._before_call, name, (args, kwargs))
        result = function(*args, **kwargs)
        if before and self._is_on:
            self._safely(self._flow.add, name, *before, args[0] if name == "__setitem__" else result)
        return result

    def _is_out_of_bounds(self) -> bool:
        if self._is_in_an_update and not torch.is_grad_enabled():
            return True
        if frames.is_probes(sys._getframe(3).f_code.co_filename) or in_data_worker():
            return True
        if private.is_jit_tracing() or torch.compiler.is_compiling():
            return True
        return _is_capturing()

    def _begin(self, name: str, args: Any, result: Any) -> None:
        self._has_begun = True
        self._flow.add(name, *self._before_call(name, args), result)

    def _before_call(self, name: str, arguments: Any) -> tuple[dataflow.Site, list[TensorState]]:
        site = dataflow.current_site()
        sources = self._flow.sources(arguments, site)
        if (name in _READS or name in _REFUSALS) and sources and self._in_a_read_value is None:
            matters = name in _REFUSALS or next(dataflow.tensors_in(arguments)).numel() == 1
            if matters and sources[0].operation and math.isnan(sources[0].worst):
                self._in_a_read_value = self._blame_forward(sources[0])
        return site, sources

    def _blame_forward(self, made: TensorState) -> _Blame:
        models = Models()
        weights = {
            id(weight): weight for module in models.modules for weight in module.parameters(recurse=False)
        }
        bad_weights = _not_finite(weights).keys() - (self._began_bad or set())
        path = dataflow.path_to_the_origin(made, bad_weights)
        first = path[-1]
        module = first.site.loss_module or first.site.module
        where, name = _place_of(path), models.name(id(module())) if module else None
        if isinstance(first.outside, int):
            if self._in_the_gradients:
                return self._in_the_gradients
            where, name = "update" if self._has_updated else "forward", _owner(models, first.outside)
        elif first.outside and (holder := _owner(models, id(first.outside()))):
            where, name = "forward", holder
        line = first.site.line and first.site.line.short
        return _Blame(self.step, where, name, line, first.operation, first.worst or math.nan)

    # The backward pass

    def _run_pass(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._has_passed = True
        outputs = list(dataflow.tensors_in(args[0] if args else kwargs))
        backward = self._safely(self._before_pass, outputs)
        try:
            result = function(*args, **kwargs)
        finally:
            if backward:
                backward.unhook()
        if backward:
            self._safely(self._after_pass, backward)
        return result

    def _before_pass(self, outputs: list[torch.Tensor]) -> BackwardFlow | None:
        for output in outputs:
            made = self._flow.maker_of(output)
            if made and made.worst:
                # A scaler's product may overflow although the loss is finite.
                is_scaled = made.operation == "mul" and not any(source.worst for source in made.sources)
                if not is_scaled:
                    self._report(self._blame_forward(made))
                    return None
        graph = Graph(outputs)
        if self._began_bad is None:
            self._began_bad = set(_not_finite(graph.leaves))
        return BackwardFlow(graph)

    def _after_pass(self, backward: BackwardFlow) -> None:
        found = backward.first_bad_node()
        if found is None:
            if self._in_the_gradients and not _not_finite(gradients_of(backward.graph.leaves)):
                self._in_the_gradients, self._bad_steps = None, {}
            return
        # Under a scaler the latest step tells most: an earlier one may only have overflowed.
        if self.step not in self._bad_steps:
            self._in_the_gradients = self._bad_steps[self.step] = self._blame_backward(*found)
        if len(self._bad_steps) >= _BAD_STEPS_IN_A_ROW:
            line = self._bad_steps[self.step].line
            self._report(next(blame for blame in self._bad_steps.values() if blame.line == line))

    def _blame_backward(self, node: Node, value: float) -> _Blame:
        made = self._flow.maker_of_node(node)
        module = made and (made.site.loss_module or made.site.module)
        name = Models().name(id(module())) if module else None
        line = made.site.line.short if made and made.site.line else None
        return _Blame(self.step, "backward", name, line, operation(node), value)

    # The update

    def _before_update(self, *_: object) -> None:
        self._is_in_an_update, self._step_of_the_update = True, self.step

    def _after_update(self, optimizer: Optimizer) -> None:
        self._is_in_an_update, self._has_updated = False, True
        self._flow.forget()
        if not (self._is_on and self._has_passed) or _is_capturing():
            return
        with private.outside_function_modes():
            bad = _not_finite(trained_weights(weights_of(optimizer)))
        if key := next((key for key in bad if key not in (self._began_bad or ())), None):
            line = frames.current_users()
            name, call = _owner(Models(), key), f"{type(optimizer).__name__}.step"
            blame = _Blame(self._step_of_the_update, "update", name, line and line.short, call, bad[key])
            self._report(self._in_the_gradients or blame)

    # The result

    def _report(self, blame: _Blame) -> None:
        self.stop()
        self._send("origin", **blame._asdict())

    def _safely(self, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except Exception as error:
            reraise_if_the_scripts(error)
            self._say_why_not(one_line(error))
            return None

    def _say_why_not(self, why: str) -> None:
        self.stop()
        super()._say_why_not(why)


def _never_compile(dynamo: object) -> None:
    """The operations inside a compiled graph cannot be seen."""
    torch.compiler.set_stance("force_eager")


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _not_finite(by_key: Mapping[int, torch.Tensor]) -> dict[int, float]:
    """The keys of the tensors that hold NaN or inf, and which of the two."""
    sizes = summaries.largest(by_key)
    if summaries.all_finite(sizes.values()):
        return {}
    return {key: float(sizes[key]) for key in by_key if key in sizes and not sizes[key].isfinite()}


def _owner(models: Models, key: int) -> str | None:
    return models.name(id(models.owner(key)))


def _place_of(path: list[TensorState]) -> NanPlace:
    """`path` runs from the loss back to the first tensor that was not finite."""
    first = path[-1]
    is_from_outside = first.operation is None or not (first.site.module or first.is_of_the_loss)
    if is_from_outside and not first.has_graph:
        return "input"
    if first.is_of_the_loss:
        return "loss"
    return "forward" if any(made.site.module and not made.is_of_the_loss for made in path) else "loss"
