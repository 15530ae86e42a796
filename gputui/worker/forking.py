"""Checks and resets that let a fork of the warm worker stand in for a fresh process."""

import ctypes
import os
import site
import sys
import sysconfig
import threading

_CUDA_NOT_INITIALIZED = 3


def check_safe() -> None:
    """Exits if the imports have left something that a fork cannot use. Runs then start cold."""
    import torch

    if torch.version.hip or getattr(torch.version, "xpu", None):
        raise SystemExit("Only for CUDA can gputui tell that the driver has not been started.")
    if _has_started_cuda():
        raise SystemExit("An import has started CUDA.")
    if threading.active_count() > 1:
        raise SystemExit("An import has started a thread.")


def _has_started_cuda() -> bool:
    """Asks the driver. torch does not count a mere look at the devices, which already spoils a fork."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)


def reseed() -> None:
    """All forks would draw the same numbers from numpy. Python reseeds its own, and the worker torch's."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


class ImportedSources:
    """The code that has been imported, to tell when it is out of date.

    Someone who installs another torch and runs the preset again must get a verdict on the new one.
    """

    def __init__(self) -> None:
        # Installing or removing a package changes the folder that holds it.
        folders = [*site.getsitepackages(), site.getusersitepackages()]
        installed = (*folders, sysconfig.get_path("stdlib"))
        # Through __dict__, as a lazy module would import more for any attribute that it lacks.
        files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        edited = [file for file in files if isinstance(file, str) and not file.startswith(installed)]
        self._changed_at = {path: _changed_at(path) for path in [*folders, *edited]}

    def have_changed(self) -> bool:
        return any(_changed_at(path) != before for path, before in self._changed_at.items())


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
