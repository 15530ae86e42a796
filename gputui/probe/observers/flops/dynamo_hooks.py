"""Hooks Dynamo, to read each graph that it traces and to hear of each call of one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol

from torch import Tensor

from gputui.probe.observers.flops.calls import ModelCall
from gputui.probe.observers.flops.compiled import CompiledGraph
from gputui.torch_private import flops as private
from gputui.torch_private.core import DYNAMO_TRACER
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import AnyFunction, HookedCall, Patches, never_compiled

_GRAPH = "gputui_graph"
"""The attribute that holds what was read of a graph until its compiled function is installed."""


class GraphListener(Protocol):
    is_listening: bool

    def graph_called(self, graph: CompiledGraph, arguments: Sequence[Tensor]) -> ModelCall | None: ...

    def graph_captured(self, graph: CompiledGraph, arguments: Sequence[Tensor]) -> None: ...


def hook_dynamo(patches: Patches, listener: GraphListener) -> None:
    def read(call: HookedCall) -> None:
        if not call.instance.export:
            vars(call.instance)[_GRAPH] = CompiledGraph(call.argument(1, "gm"))

    def wrap_compiled(compiled: AnyFunction, graph: CompiledGraph) -> AnyFunction:
        """No guard looks at the function that Dynamo's bytecode calls, so nothing is compiled again."""

        def run_graph(*arguments: Any, **options: Any) -> Any:
            if own_work.is_under_way():
                patches.run(listener.graph_captured, graph, arguments)
                return compiled(*arguments, **options)
            call = patches.run(listener.graph_called, graph, arguments) if listener.is_listening else None
            result = compiled(*arguments, **options)
            if call:
                patches.run(call.end)
            return result

        return functools.wraps(compiled)(never_compiled(run_graph))

    def wrap_install(original: AnyFunction) -> AnyFunction:
        def install(output: object, name: str, value: Any) -> Any:
            if name.startswith(private.COMPILED_FUNCTION_PREFIX) and (
                graph := vars(output).pop(_GRAPH, None)
            ):
                value = wrap_compiled(value, graph)
            return original(output, name, value)

        return install

    def hook(tracer: ModuleType) -> None:
        patches.listen(tracer.OutputGraph, "call_user_compiler", before=read, in_compiler=True)
        patches.wrap(tracer.OutputGraph, "install_global_unsafe", wrap_install)

    patches.when_imported(DYNAMO_TRACER, hook)
