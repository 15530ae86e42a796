"""Calls a function once a module has been imported, so that gputui never imports a library itself.

The `sitecustomize` of a watched command imports this, so it must be quick, and must not fail on any Python 3.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    Callback = Callable[[ModuleType], object]

_waiting = {}  # type: dict[str, list[Callback]]


def after_import(name: str, callback: "Callback") -> None:
    """Gives the module to `callback`: now if it has been imported, and else once it is."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def cancel(name: str, callback: "Callback") -> None:
    if callback in _waiting.get(name, ()):
        _waiting[name].remove(callback)
        if not _waiting[name]:
            _take_callbacks(name)


def _take_callbacks(name: str) -> "list[Callback]":
    callbacks = _waiting.pop(name, [])
    if not _waiting and _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    return callbacks


class _Finder:
    """It waits until the module has run, since a library may first only ask whether it is there."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _waiting:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader = getattr(spec, "loader", None)
        if loader is not None and hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve many modules.
                    for callback in _take_callbacks(name):
                        callback(module)

            loader.exec_module = exec_module
        return spec


_FINDER = _Finder()
