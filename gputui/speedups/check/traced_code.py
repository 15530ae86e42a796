"""Remembers which Python torch.compile has traced.

Compiled code does not run that Python, so following a call cannot show it. But it is compiled anew when
something changes that the Python has read, and a replay would miss that.
"""

from __future__ import annotations

from types import CodeType, ModuleType
from typing import Any

from gputui.torch_private import speedups as private
from gputui.torch_tools.patching import HookedCall, Patches

Functions = dict[int, tuple[CodeType, dict[str, Any]]]
"""The code of each and its globals, by the code's id."""

_traced: dict[tuple[str, int, str], Functions] = {}


def listen(patches: Patches) -> None:
    def hook(module: ModuleType) -> None:
        patches.listen(module.InstructionTranslatorBase, "__init__", after=_note, in_compiler=True)

    patches.when_imported(private.DYNAMO_INTERPRETER, hook)


def behind(code: CodeType) -> Functions | None:
    """All that was traced to compile this function. None if that has not been seen."""
    return _traced.get(_place_of(code))


def is_compiled(code: CodeType) -> bool:
    """Dynamo's bytecode calls each graph through a global of that name."""
    return any(name.startswith(private.COMPILED_FUNCTION_PREFIX) for name in code.co_names)


def _note(call: HookedCall) -> None:
    root, code, variables = private.being_traced(call.instance)
    _traced.setdefault(_place_of(root), {})[id(code)] = code, variables


def _place_of(code: CodeType) -> tuple[str, int, str]:
    """A function shares it with the bytecode that Dynamo runs in its stead."""
    return code.co_filename, code.co_firstlineno, code.co_name
