"""The `sitecustomize` of a watched command. It costs a Python that never trains next to nothing.

It must not fail on any Python 3, and imports the rest of the probe only when that is needed.
"""

import atexit
import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class AfterImport:
    """A finder that calls a function once a module has run. A library may first only ask if it is there."""

    def __init__(self, callbacks: "dict[str, Callable[[ModuleType], object]]") -> None:
        self._callbacks = callbacks

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self._callbacks:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader = getattr(spec, "loader", None)
        if loader is not None and hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == name and name in self._callbacks and self in sys.meta_path:
                    self._callbacks.pop(name)(module)

            loader.exec_module = exec_module
        return spec

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


class _FindsGputui:
    """The command's Python may lack gputui. Putting our site-packages on its path would shadow its own."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "gputui":
            return None
        return PathFinder.find_spec(name, [os.path.abspath(os.path.join(__file__, "../../../.."))])


class _AfterTorch(AfterImport):
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "torch":
            _show_arrival()
        return super().find_spec(name, path, target)


def _show_arrival() -> None:
    """Tells the recorder that the probe is here, before torch's libraries show in the memory map."""
    try:
        from gputui.probe import link

        link.show_arrival()
    except Exception:  # The recorder is gone, or this Python is too old for the rest of the probe.
        return


def _install(torch: "ModuleType") -> None:
    _after_torch.remove()
    try:
        from gputui.probe import hooks

        hooks.install()
    except Exception as error:
        _say_that_the_probe_is_off(error)
    try:
        from gputui.probe import extras

        extras.install()
    except Exception as error:
        _say_that_the_probe_is_off(error)


def _guard_a_trial() -> None:
    """A trial whose writes cannot be redirected does not run: its trackers would be the real ones."""
    try:
        from gputui.probe.guard import install

        install.install()
    except Exception as error:
        sys.stderr.write("gputui: this trial cannot be kept from your files: " + repr(error) + "\n")
        sys.stderr.flush()
        os._exit(1)


def _say_that_the_probe_is_off(error: Exception) -> None:
    try:
        sys.stderr.write("gputui: the probe is off, and training goes on: " + repr(error) + "\n")
        from gputui.probe.watcher import watcher
    except Exception:  # There is no stderr, or this Python is too old for the rest of the probe.
        return
    watcher.report_no_hooks(error)


def _report_exception() -> None:
    """Reports an uncaught exception. Python keeps it in sys.last_value, whatever the excepthook is."""
    error = getattr(sys, "last_value", None)
    # A debugger or a test runner also keeps an exception there, but one that it has caught.
    stack = getattr(error, "__traceback__", None)
    if isinstance(error, Exception) and (stack is None or stack.tb_frame.f_back is None):
        try:
            from gputui.probe.watcher import watcher
        except Exception:
            return
        watcher.report_failure(error)


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        _kept.append(sys.modules[__name__])
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


_TRIAL_VARIABLE = "GPUTUI_TRIAL"  # Spelt here too, as importing it would cost every Python.
_kept = []  # type: list[object]
_after_torch = _AfterTorch({"torch": _install})

if __name__ == "sitecustomize":
    sys.meta_path[:0] = [_after_torch, _FindsGputui]
    atexit.register(_report_exception)
    if _TRIAL_VARIABLE in os.environ:
        _guard_a_trial()
    _run_the_hidden_sitecustomize()
