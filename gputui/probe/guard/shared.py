"""The places that a trial may really write to: caches, which every later trial would have to fill again."""

from __future__ import annotations

import os
import sys
from types import FrameType

from gputui.protocol.frames import is_users

_NAMED_BY = (
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "PYTHONPYCACHEPREFIX",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
)
_KEEPERS = (
    "huggingface_hub.",
    "datasets.",
    "filelock.",
    "transformers.dynamic_module_utils.",
    "torch.hub.",
    "torch.utils.cpp_extension.",
    "torch._inductor.",
    "torch._dynamo.",
    "torch._functorch.",
    "triton.",
    "importlib._bootstrap_external.",
    "_frozen_importlib_external.",
)
"""The modules that keep those caches."""


class Caches:
    """A user may keep files of their own in a cache's folder, so only its library's writes are real."""

    def __init__(self) -> None:
        environment = os.environ
        cache = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        hub = environment.get("HF_HOME") or os.path.join(cache, "huggingface")
        places = [os.path.join(hub, part) for part in ("hub", "datasets", "modules", "xet")]
        places += [
            os.path.join(environment.get("TORCH_HOME") or os.path.join(cache, "torch"), "hub"),
            os.path.join(cache, "torch_extensions"),
            os.path.join(environment.get("TRITON_HOME") or os.path.expanduser("~"), ".triton"),
            *(environment[name] for name in _NAMED_BY if environment.get(name)),
        ]
        self._places = tuple(os.path.realpath(os.path.expanduser(place)) + "/" for place in places)

    def takes_this_write(self, name: str) -> bool:
        """Whether the write that this thread is making to a file is one to a cache."""
        if "/torchinductor_" in name:
            return True
        if "/__pycache__" in name and ("-packages/" in name or name.startswith(sys.base_prefix + "/lib")):
            return True
        return (name + "/").startswith(self._places) and _comes_from_a_keeper()


def _comes_from_a_keeper() -> bool:
    """The script's own code may run inside a keeper's, as in an import or a compiled function."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        if f"{frame.f_globals.get('__name__')}.".startswith(_KEEPERS):
            return True
        frame = frame.f_back
    return False
