"""Remembers which Python torch.compile has traced.

Compiled code does not run that Python, so following a call cannot show it. But it is compiled anew when
something changes that the Python has read, and a replay would miss that.
"""

from __future__ import annotations

import functools
from types import CodeType, ModuleType
from typing import Any

from gputui.torch_private import speedups as private
from gputui.torch_tools.patching import HookedCall, Patches

Functions = dict[int, tuple[CodeType, dict[str, Any]]]
"""The code of each and its globals, by the code's id."""

_under_way: dict[int, Functions] = {}
"""By the id of the code that is being compiled."""
_finished: dict[int, tuple[CodeType, Functions]] = {}
"""By the id of the bytecode that Dynamo runs in its stead. That is held, so that no other gets its id."""


def listen(patches: Patches) -> None:
    def hook_tracing(module: ModuleType) -> None:
        patches.listen(module.InstructionTranslatorBase, "__init__", after=_note, in_compiler=True)

    def hook_results(module: ModuleType) -> None:
        patches.on_undo(module.register_bytecode_hook(functools.partial(patches.guard, _finish)).remove)

    patches.when_imported(private.DYNAMO_INTERPRETER, hook_tracing)
    patches.when_imported(private.DYNAMO_CONVERTER, hook_results)


def behind(bytecode: CodeType) -> Functions | None:
    """All that was traced to make it. None if it is not Dynamo's, or that has not been seen."""
    return _finished[id(bytecode)][1] if id(bytecode) in _finished else None


def is_compiled(code: CodeType) -> bool:
    """Dynamo's bytecode calls each graph through a global of that name."""
    return any(name.startswith(private.COMPILED_FUNCTION_PREFIX) for name in code.co_names)


def _note(call: HookedCall) -> None:
    root, code, variables = private.being_traced(call.instance)
    _under_way.setdefault(id(root), {})[id(code)] = code, variables


def _finish(root: CodeType, bytecode: CodeType) -> None:
    _finished[id(bytecode)] = bytecode, _under_way.pop(id(root))
