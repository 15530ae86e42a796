"""The places that a trial may really write to: caches, which every later trial would have to fill again."""

from __future__ import annotations

import os
import sys

_NAMED_BY = (
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "PYTHONPYCACHEPREFIX",
)


def shared_places() -> list[str]:
    """The folders. One that holds the working folder is the user's too, and is left out."""
    environment = os.environ
    cache = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = environment.get("HF_HOME") or os.path.join(cache, "huggingface")
    places = [os.path.join(hub, part) for part in ("hub", "datasets", "modules", "xet")]
    places += [
        os.path.join(environment.get("TORCH_HOME") or os.path.join(cache, "torch"), "hub"),
        os.path.join(cache, "torch", "kernels"),
        os.path.join(cache, "torch_extensions"),
        os.path.join(environment.get("TRITON_HOME") or os.path.expanduser("~"), ".triton"),
        *(environment[name] for name in _NAMED_BY if environment.get(name)),
    ]
    here = os.path.realpath(os.getcwd()) + "/"
    places = [os.path.realpath(os.path.expanduser(place)) for place in places]
    return [place for place in places if not here.startswith(place.rstrip("/") + "/")]


def is_a_cache(path: str) -> bool:
    """For the caches that have no fixed place: the compiler's, and the bytecode of installed packages."""
    if "/torchinductor_" in path:
        return True
    return "/__pycache__" in path and ("-packages/" in path or path.startswith(sys.base_prefix + "/lib"))
