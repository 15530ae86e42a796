"""The caches that a trial may really write to, as every later trial would have to fill them again."""

from __future__ import annotations

import getpass
import os
import re
import sys
import tempfile
from contextlib import suppress
from types import FrameType

from gputui.probe.trial.guard.overlay import is_within
from gputui.protocol.frames import is_users
from gputui.torch_private.without_torch import COMPILER_PACKAGES

_INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
_READ_BY_COMPILERS = (_INDUCTOR, "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
_CACHE_LIBRARIES = (
    "huggingface_hub.",
    "datasets.",
    "filelock.",
    "transformers.dynamic_module_utils.",
    "torch.hub.",
    "torch.utils.cpp_extension.",
    *COMPILER_PACKAGES,
    "triton.",
)


def prepare() -> dict[str, str]:
    """The folder of each cache, by the variable that names it. Landlock needs them to be there already."""
    cwd, home = os.getcwd(), os.path.realpath(os.path.expanduser("~"))
    found = {}
    for name, usual in _usual_folders().items():
        if not (given := os.environ.get(name) or usual):
            continue
        folder = os.path.realpath(os.path.expanduser(given))
        if is_within(cwd, [folder]) or is_within(home, [folder]):
            continue  # It is far more than a cache.
        if not is_within(folder, [cwd]) or is_within(home, [cwd]):
            with suppress(OSError):
                os.makedirs(folder, exist_ok=True)
        if os.path.isdir(folder):
            found[name] = folder
    if _INDUCTOR in found:  # It would move with $TMPDIR.
        os.environ[_INDUCTOR] = found[_INDUCTOR]
    return found


def _usual_folders() -> dict[str, str | None]:
    environment = os.environ
    cache = environment.get("XDG_CACHE_HOME") or "~/.cache"
    hub = environment.get("HF_HOME") or f"{cache}/huggingface"
    return {
        "HF_HUB_CACHE": environment.get("HUGGINGFACE_HUB_CACHE") or f"{hub}/hub",
        "HF_DATASETS_CACHE": f"{hub}/datasets",
        "HF_MODULES_CACHE": f"{hub}/modules",
        "HF_XET_CACHE": f"{hub}/xet",
        "torch.hub": f"{environment.get('TORCH_HOME') or f'{cache}/torch'}/hub",
        "TORCH_EXTENSIONS_DIR": f"{cache}/torch_extensions",
        "PYTORCH_KERNEL_CACHE_PATH": f"{cache}/torch/kernels",
        _INDUCTOR: f"{tempfile.gettempdir()}/torchinductor_{_user()}",
        # Inductor keeps these in its usual folder, whatever the variable says.
        "precompiled headers": f"{tempfile.gettempdir()}/torchinductor_{_user()}/precompiled_headers",
        "TRITON_CACHE_DIR": f"{environment.get('TRITON_HOME') or '~'}/.triton/cache",
        "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
        "PYTHONPYCACHEPREFIX": None,
    }


def _user() -> str:
    """As Inductor spells it."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


def keep_compilers_in(caches: dict[str, str]) -> None:
    """Undoes a wrapper's choice of another folder. A compiler could not read its sources from the overlay."""
    for name in _READ_BY_COMPILERS:
        if name in os.environ and name in caches:
            os.environ[name] = caches[name]


def is_a_librarys_write(name: str, caches: dict[str, str]) -> bool:
    """Whether this thread is writing to a cache. A user may keep files of their own in its folder."""
    if _INDUCTOR in caches and is_within(name, [caches[_INDUCTOR]]):
        return True
    return is_within(name, caches.values()) and _called_by_cache_library()


def _called_by_cache_library() -> bool:
    """The script's own code may run inside such a library's, as in a compiled function."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        if f"{frame.f_globals.get('__name__')}.".startswith(_CACHE_LIBRARIES):
            return True
        frame = frame.f_back
    return False
