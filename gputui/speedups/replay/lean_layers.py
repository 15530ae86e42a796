"""Leaner forms of a few common layers, for use inside a graph. They compute the same, with fewer kernels.

Once the launches are gone, a fine-tune's time goes to casts and sums around its products. The graph is
compared with the plain call all the same, and is captured again without these if it differs.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import get_ident
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Identity, Linear, Module, functional
from torch.nn.modules import transformer

from gputui.speedups.replay import dropout, lean_rotary
from gputui.torch_private import speedups as private
from gputui.torch_tools.patching import AnyFunction, wrap

_LLAMAS_NORM = {"dtype", "to", "torch", "float32", "pow", "mean", "rsqrt", "variance_epsilon", "weight"}
"""The names in the `forward` of Llama's RMSNorm, which most models of transformers repeat."""
_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation")
"""transformers writes these out in eight kernels."""


class LeanLayers:
    def __init__(self, modules: Sequence[Module]) -> None:
        self._lora_class = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
        self._loras = [
            module for module in modules if type(module) is self._lora_class and _adapter_of(module)
        ]
        classes = set(map(type, modules))
        self._forwards: dict[type, AnyFunction] = dict.fromkeys(filter(_is_llamas_norm, classes), _rms_norm)
        for kind in filter(_is_a_tanh_gelu, classes):
            self._forwards[kind] = _tanh_gelu
        self._rotary_files = lean_rotary.files_that_have_it(classes)
        stacks = (torch.nn.TransformerEncoder, torch.nn.TransformerDecoder)
        self._has_a_stack = any(isinstance(module, stacks) for module in modules)

    def __bool__(self) -> bool:
        return bool(self._loras or self._forwards or self._rotary_files or self._has_a_stack)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one forward pass."""
        with ExitStack() as stack:
            replace = functools.partial(_replace, stack)
            if self._loras:
                replace(self._lora_class, "forward", functools.partial(_lora, _Adapters(self._loras)))
            for kind, forward in self._forwards.items():
                replace(kind, "forward", forward)
            for file in self._rotary_files:
                replace(file, lean_rotary.FUNCTION, lean_rotary.Rotary())
            if self._has_a_stack:
                replace(transformer, private.TEST_THE_MASK, _causal_only_if_told)
            yield


def _replace(stack: ExitStack, owner: object, name: str, lean: AnyFunction) -> None:
    """`lean` may return None, to leave a call to the original."""
    thread = get_ident()

    def make(original: AnyFunction) -> AnyFunction:
        def either(*args: Any, **kwargs: Any) -> Any:
            result = lean(*args, **kwargs) if get_ident() == thread else None
            return original(*args, **kwargs) if result is None else result

        return either

    stack.callback(wrap(owner, name, make))


# nn.Transformer


def _causal_only_if_told(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    """torch waits for the GPU to see whether a mask is causal. That is only a hint, and the mask will do."""
    return is_causal is True


# RMSNorm


@functools.cache
def _is_llamas_norm(kind: type) -> bool:
    """Cohere's has the same names and takes off the mean, so it is also tried on a few numbers."""
    forward: Any = vars(kind).get("forward")
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    if not kind.__module__.startswith("transformers.") or set(names) != _LLAMAS_NORM:
        return False
    weight, row = torch.linspace(1, 2, 8, device="cpu", dtype=torch.float32).view(2, 4)
    norm = SimpleNamespace(weight=weight, variance_epsilon=0.5)
    try:
        return torch.allclose(forward(norm, row), _rms_norm(norm, row))
    except (TypeError, RuntimeError, IndexError):
        return False


def _rms_norm(norm: Any, hidden_states: Tensor) -> Any:
    shape, weight, epsilon = hidden_states.shape[-1:], norm.weight, norm.variance_epsilon
    with torch.autocast(hidden_states.device.type, enabled=False):
        if weight.dtype is hidden_states.dtype and weight.shape == shape:
            return functional.rms_norm(hidden_states, shape, weight, epsilon)
        return weight * functional.rms_norm(hidden_states, shape, eps=epsilon)


# GELU


def _is_a_tanh_gelu(kind: type) -> bool:
    return kind.__module__ == "transformers.activations" and kind.__name__ in _TANH_GELUS


def _tanh_gelu(activation: Module, input: Tensor) -> Tensor | None:
    """Under autocast the long form gives fp32."""
    return (
        None if torch.is_autocast_enabled(input.device.type) else functional.gelu(input, approximate="tanh")
    )


# peft's LoRA


def _adapter_of(layer: Any) -> str | None:
    """The name of its one active adapter, if that is plain LoRA."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.merged or layer.disable_adapters or getattr(layer, "lora_variant", True):
        return None
    parts = layer.base_layer, layer.lora_A[names[0]], layer.lora_B[names[0]]
    is_plain = all(type(part) is Linear and not private.has_forward_hooks(part) for part in parts)
    has_plain_dropout = type(layer.lora_dropout[names[0]]) in (Dropout, Identity)
    return names[0] if is_plain and has_plain_dropout and parts[2].bias is None else None


class _Adapters:
    """The adapters' weights, scaled and in the type that they are used in. A few kernels do that for all."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.names = {id(layer): _adapter_of(layer) for layer in layers}
        self._layers = layers
        self._prepared: dict[torch.dtype, dict[int, tuple[Tensor, Tensor]]] = {}

    def of(self, layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The weights that project down and up."""
        if dtype not in self._prepared:
            weights: list[Tensor] = []
            scales: list[float] = []
            for each, name in zip(self._layers, self.names.values()):
                weights += each.lora_A[name].weight, each.lora_B[name].weight
                scales += 1.0, float(each.scaling[name])
            copies = _scale_and_cast(dtype, scales, *weights)
            self._prepared[dtype] = dict(zip(self.names, zip(copies[::2], copies[1::2])))
        return self._prepared[dtype][id(layer)]


class _ScaleAndCast(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, dtype: torch.dtype, scales: list[float], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        copies = _copies(private.multiply_all(list(weights), scales), [dtype] * len(weights))
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(copy for copy, weight in zip(copies, weights) if not weight.requires_grad)
        )
        context.scales, context.dtypes = scales, [weight.dtype for weight in weights]
        return tuple(copies)

    @staticmethod
    def backward(context: Any, *given: Any) -> tuple[Tensor | None, ...]:
        places = [place for place, gradient in enumerate(given) if gradient is not None]
        copies = _copies([given[place] for place in places], [context.dtypes[place] for place in places])
        gradients = dict(
            zip(places, private.multiply_all(copies, [context.scales[place] for place in places]))
        )
        return None, None, *map(gradients.get, range(len(given)))


_scale_and_cast: AnyFunction = _ScaleAndCast.apply


def _copies(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor, dtype in zip(tensors, dtypes)]
    private.copy_all(copies, list(tensors))
    return copies


def _lora(adapters: _Adapters, layer: Any, x: Tensor, *args: object, **kwargs: object) -> Tensor | None:
    """peft widens the input to the adapter's type, only for autocast to narrow it again."""
    name, kind = adapters.names.get(id(layer)), x.device.type
    if name is None or args or kwargs:
        return None
    own_type, drop = layer.lora_A[name].weight.dtype, layer.lora_dropout[name]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else own_type
    if not (torch.is_autocast_enabled(kind) or layer.base_layer.weight.dtype is x.dtype is dtype):
        return None
    down, up = adapters.of(layer, dtype)
    rows = x.reshape(-1, x.shape[-1])
    result = layer.base_layer(rows)
    if isinstance(drop, Dropout) and drop.training and drop.p > 0:
        rows = dropout.as_if_in(own_type, x, drop.p).reshape(rows.shape)
    result.addmm_(functional.linear(rows, down), up.t())
    output: Tensor = result.view(*x.shape[:-1], result.shape[-1])
    return output
