"""Dynamo, behind torch.compile and torch.export. The probe gets out of its way before it traces anything."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch

from gputui.probe import link
from gputui.probe.counting.calls import next_node
from gputui.probe.counting.compiled import CompiledGraph
from gputui.probe.patches import CAN_SKIP_CALLEES, loop, never_compiled, report, wrap
from gputui.probe.watcher import guarded, watcher
from gputui.protocol.facts import Facts

_PRODUCTS = ("linear", "matmul", "addmm", "conv1d", "conv2d", "conv3d")
_product_types: set[torch.dtype | None] = set()


def hook_compile(module: ModuleType) -> None:
    wrap(module.OptimizeContext, "__init__", _starts)


def hook_tracing(module: ModuleType) -> None:
    wrap(module.OutputGraph, "__init__", _starts)
    if hasattr(module.OutputGraph, "install_global_unsafe"):
        wrap(module.OutputGraph, "call_user_compiler", _compile)
        wrap(module.OutputGraph, "install_global_unsafe", _install)


def _starts(original: Any) -> Any:
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        loop.habits.compiles = True
        guarded(loop.dynamo_starts)(CAN_SKIP_CALLEES)
        guarded(loop.figures.counter.dynamo_starts)()
        original(self, *arguments, **options)

    return __init__


def _compile(original: Any) -> Any:
    def call_user_compiler(self: Any, graph: Any, *arguments: Any, **options: Any) -> Any:
        if not (watcher.off or self.export):
            self._gputui_graph = loop.figures.counter.graph_traced(graph)
            guarded(_note_precision)(graph)
        return original(self, graph, *arguments, **options)

    return call_user_compiler


def _note_precision(graph: Any) -> None:
    """The calls of modules cannot be seen in compiled code, so its products show the precision."""
    products = [node for node in graph.graph.nodes if getattr(node.target, "__name__", "") in _PRODUCTS]
    _product_types.update(getattr(node.meta.get("example_value"), "dtype", None) for node in products)
    if products and not link.in_data_worker():
        in_fp32 = _product_types <= {torch.float32, None}
        watcher.facts(Facts(computes_in_fp32=in_fp32))


def _install(original: Any) -> Any:
    def install_global_unsafe(self: Any, name: str, value: Any) -> Any:
        if name.startswith("__compiled_fn") and (graph := vars(self).pop("_gputui_graph", None)):
            value = _counted(value, graph)
        return original(self, name, value)

    return install_global_unsafe


def _counted(compiled: Any, graph: CompiledGraph) -> Any:
    """Wraps the function that Dynamo's bytecode calls. No guard looks at it, so nothing is compiled again."""

    def run_graph(*arguments: Any, **options: Any) -> Any:
        counter = loop.figures.counter
        call = report(counter.graph_called, graph, arguments) if counter.is_listening else None
        result = compiled(*arguments, **options)
        if call:
            call.end_node = next_node()
        return result

    return functools.wraps(compiled)(never_compiled(run_graph))
