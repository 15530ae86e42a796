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
from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Identity, Linear, Module, functional
from torch.nn.modules import transformer

from gputui.speedups.replay import dropout
from gputui.torch_private import speedups as private
from gputui.torch_tools.patching import AnyFunction, wrap

_LLAMAS_NORM = {"dtype", "to", "torch", "float32", "pow", "mean", "rsqrt", "variance_epsilon", "weight"}
"""The names in the `forward` of Llama's RMSNorm, which most models of transformers repeat."""


class LeanLayers:
    def __init__(self, modules: Sequence[Module]) -> None:
        self._lora_class = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
        self._loras = [
            module for module in modules if type(module) is self._lora_class and _adapter_of(module)
        ]
        self._norm_classes = {kind for kind in set(map(type, modules)) if _is_llamas_norm(kind)}
        stacks = (torch.nn.TransformerEncoder, torch.nn.TransformerDecoder)
        self._has_a_stack = any(isinstance(module, stacks) for module in modules)

    def __bool__(self) -> bool:
        return bool(self._loras or self._norm_classes or self._has_a_stack)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one forward pass."""
        with ExitStack() as stack:
            replace = functools.partial(_replace, stack)
            if self._loras:
                replace(self._lora_class, "forward", functools.partial(_lora, _CastAdapters(self._loras)))
            for kind in self._norm_classes:
                replace(kind, "forward", _rms_norm)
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


def _is_llamas_norm(kind: type) -> bool:
    code = getattr(vars(kind).get("forward"), "__code__", None)
    return (
        kind.__module__.startswith("transformers.")
        and code is not None
        and set(code.co_names) == _LLAMAS_NORM
    )


def _rms_norm(norm: Any, hidden_states: Tensor) -> Any:
    with torch.autocast(hidden_states.device.type, enabled=False):
        return norm.weight * functional.rms_norm(
            hidden_states, hidden_states.shape[-1:], eps=norm.variance_epsilon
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


class _CastAdapters:
    """All the adapters' weights in the type that they are used in. One kernel casts them."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.names = {id(layer): _adapter_of(layer) for layer in layers}
        self._layers = layers
        self._cast: dict[torch.dtype, dict[int, Tensor]] = {}

    def get(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype not in self._cast:
            pairs = [(layer.lora_A, layer.lora_B) for layer in self._layers]
            weights = [part[name].weight for pair, name in zip(pairs, self.names.values()) for part in pair]
            weights = [each for each in weights if each.dtype is weight.dtype and each.requires_grad]
            is_needed = weights and weight.dtype is not dtype
            self._cast[dtype] = dict(zip(map(id, weights), _cast_all(dtype, *weights))) if is_needed else {}
        return self._cast[dtype][id(weight)] if id(weight) in self._cast[dtype] else weight.to(dtype)


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.dtype = weights[0].dtype
        return tuple(_copies(weights, dtype))

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = iter(_copies([gradient for gradient in gradients if gradient is not None], context.dtype))
        return None, *(None if gradient is None else next(copies) for gradient in gradients)


_cast_all: AnyFunction = _CastAll.apply


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    if copies:
        private.copy_all(copies, list(tensors))
    return copies


def _lora(adapters: _CastAdapters, layer: Any, x: Tensor, *args: object, **kwargs: object) -> Tensor | None:
    """peft widens the input to the adapter's type, only for autocast to narrow it again."""
    name, kind = adapters.names.get(id(layer)), x.device.type
    if name is None or args or kwargs:
        return None
    down, up, drop = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_dropout[name]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else down.dtype
    if not (torch.is_autocast_enabled(kind) or layer.base_layer.weight.dtype is x.dtype is dtype):
        return None
    rows = x.reshape(-1, x.shape[-1])
    result = layer.base_layer(rows)
    if isinstance(drop, Dropout) and drop.training and drop.p > 0:
        rows = dropout.as_if_in(down.dtype, x, drop.p).reshape(rows.shape)
    narrow = functional.linear(rows, adapters.get(down, dtype))
    result.addmm_(narrow * layer.scaling[name], adapters.get(up, dtype).t())
    output: Tensor = result.view(*x.shape[:-1], result.shape[-1])
    return output
