"""The `sitecustomize` of a watched command. It costs a Python that never trains next to nothing.

It must not fail on any Python 3, and imports the rest of the probe only when that is needed.
"""

import atexit
import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _FindsGputui:
    """The command's Python may lack gputui. Putting our site-packages on its path would shadow its own."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name == "torch":
            _show_arrival()
        if name != "gputui":
            return None
        return PathFinder.find_spec(name, [os.path.abspath(os.path.join(__file__, "../../../.."))])


def _show_arrival() -> None:
    """Tells the recorder that the probe is here, before torch's libraries show in the memory map."""
    try:
        from gputui.probe.transport import link

        link.show_arrival()
    except Exception:  # The recorder is gone, or this Python is too old for the rest of the probe.
        return


def _wait_for_torch() -> None:
    try:
        from gputui.after_import import after_import
    except Exception:  # This user cannot read gputui. The recorder notices a torch that has no probe.
        return
    after_import("torch", _attach)


def _attach(torch: "ModuleType") -> None:
    try:
        from gputui.probe import boot

        boot.attach_to_torch()
    except Exception as error:
        if sys.stderr:
            sys.stderr.write("gputui: the probe is off, and training goes on: " + repr(error) + "\n")


def _guard_a_trial() -> None:
    """A trial whose writes cannot be redirected does not run: its trackers would be the real ones."""
    try:
        from gputui.probe.trial.guard import install

        install.install()
    except Exception as error:
        sys.stderr.write("gputui: this trial cannot be kept from your files: " + repr(error) + "\n")
        sys.stderr.flush()
        os._exit(1)


def _report_exception() -> None:
    """Reports an uncaught exception. Python keeps it in sys.last_value, whatever the excepthook is."""
    error = getattr(sys, "last_value", None)
    # A debugger or a test runner also keeps an exception there, but one that it has caught.
    stack = getattr(error, "__traceback__", None)
    if isinstance(error, Exception) and (stack is None or stack.tb_frame.f_back is None):
        try:
            from gputui.probe.boot import recording
        except Exception:
            return
        recording.report_failure(error)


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

if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _FindsGputui)
    _wait_for_torch()
    atexit.register(_report_exception)
    if _TRIAL_VARIABLE in os.environ:
        _guard_a_trial()
    _run_the_hidden_sitecustomize()
