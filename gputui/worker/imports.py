"""The slow imports of a worker, which are most of its start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from gputui.workloads.architectures import ARCHITECTURES

_NOT_NEEDED = ("sklearn", "scipy", "torchaudio")
"""transformers imports these wherever they are installed, although no built-in workload uses them."""


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make a million objects and little garbage, so no collection, now or later, looks at them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@_without_collecting()
def import_torch() -> None:
    import_module("gputui.worker.job")


@_without_collecting()
def import_for_optimizers() -> None:
    """Every optimizer imports torch's compiler, which takes as long as torch itself."""
    from gputui.torch_private.presets import import_dynamo

    import_dynamo()


@_without_collecting()
def import_transformers() -> None:
    for name in _NOT_NEEDED:
        # With None there, the package counts as not installed.
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    import_module("gputui.workloads.causal_lm")
    import_module("transformers.modeling_utils")
    import_module("transformers.models.auto.modeling_auto")


@_without_collecting()
def import_the_presets_models() -> None:
    """transformers imports each class when it is first asked for."""
    import transformers

    _ = transformers.AutoTokenizer
    for architecture in ARCHITECTURES.values():
        with suppress(KeyError):  # Another version may not have the model.
            config_class = transformers.CONFIG_MAPPING[architecture["model_type"]]
            _ = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
