"""The slow imports of a worker, which are most of its start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from gputui.workloads.architectures import ARCHITECTURES

_UNUSED_PACKAGES = ("sklearn", "scipy", "torchaudio")
"""transformers imports these wherever they are installed, although no built-in workload uses them."""


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Imports make a million objects and little garbage, so no collection, now or later, looks at them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@_gc_disabled()
def import_torch() -> None:
    import_module("gputui.worker.job")


@_gc_disabled()
def import_for_optimizers() -> None:
    """Every optimizer imports torch's compiler, which takes as long as torch itself."""
    from gputui.torch_private.presets import import_dynamo

    import_dynamo()


@_gc_disabled()
def import_transformers() -> None:
    for name in _UNUSED_PACKAGES:
        # With None there, the package counts as not installed.
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    import_module("gputui.workloads.causal_lm")
    import_module("transformers.modeling_utils")
    import_module("transformers.models.auto.modeling_auto")


@_gc_disabled()
def import_model_classes() -> None:
    """transformers imports each class when it is first asked for."""
    import transformers

    _ = transformers.AutoTokenizer
    for architecture in ARCHITECTURES.values():
        with suppress(KeyError):  # Another version may not have the model.
            config_class = transformers.CONFIG_MAPPING[architecture["model_type"]]
            _ = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
