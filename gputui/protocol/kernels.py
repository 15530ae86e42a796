"""The kinds of work that a profile's kernels and operators are grouped into, and their names."""

from __future__ import annotations

import functools
import re

from gputui.protocol.names import Name


class KernelKind(Name):
    PRODUCTS = "products"
    ATTENTION = "attention"
    CONVOLUTIONS = "convolutions"
    NORMALIZATION = "normalization"
    ELEMENTWISE = "elementwise"
    OPTIMIZER = "optimizer"
    COMMUNICATION = "communication"
    COPIES = "copies"
    OTHER = "other"


# The first that matches wins. Inductor names a kernel after all that it has fused, so those come early.
_KERNELS = (
    (KernelKind.COMMUNICATION, r"nccl|rccl|oneccl|^gloo:"),
    (KernelKind.OPTIMIZER, r"multi_tensor_apply|^triton_for_|optimizer|adam|lpnorm_cleanup"),
    (KernelKind.NORMALIZATION, r"^triton_(red|per)_.*(norm|softmax|rsqrt)|^triton_poi_.*batch_norm"),
    (KernelKind.ELEMENTWISE, r"^triton_(poi|red|per)_"),
    (KernelKind.ATTENTION, r"flash|fmha|sdpa|attention|attn|compute_dot_do_o|convert_dq"),
    (
        KernelKind.NORMALIZATION,
        r"(layer|batch|group|rms|instance)_?norm|\bbn_|gammabeta|rowwisemoments|softmax",
    ),
    (
        KernelKind.CONVOLUTIONS,
        r"conv(?!ert)|fprop|dgrad|wgrad|winograd|implicit_?gemm|im2col|col2im|nchwtonhwc|nhwctonchw",
    ),
    (KernelKind.PRODUCTS, r"gemm|gemv|nvjet|cublas|cutlass|matmul|^triton_(tem_|b?mm)|^cijk_|\bdot_kernel"),
    (KernelKind.COPIES, r"^memcpy|^memset|copy"),
    (KernelKind.OTHER, r"index|gather|scatter|embedding|sort"),
    (KernelKind.ELEMENTWISE, r"elementwise|reduce_kernel|dropout"),
)
_ELEMENTWISE = (
    r"abs|add|addcdiv|addcmul|all|amax|any|bernoulli|bitwise_\w+|clamp\w*|cos|div|dropout|elu|eq|erf|exp|fill|ge|"
    r"gelu|gt|hard\w+|le|leaky_relu|lerp|log|log1p|log_sigmoid\w*|lt|masked_fill|max|maximum|mean|min|minimum|mish|"
    r"mse_loss|mul|native_dropout|ne|neg|norm|linalg_vector_norm|pow|reciprocal|relu|rsqrt|rsub|sgn|sigmoid|sign|"
    r"silu|sin|softplus|sqrt|square|sub|sum|tanh|threshold|var|where|zero"
)
_OPERATORS = (
    (KernelKind.COMMUNICATION, r"^(_?c10d\w*::|gloo:|nccl:|record_param_comms)"),
    (KernelKind.OPTIMIZER, r"^optimizer\.step|^aten::_(foreach_|fused_(adam|sgd|adagrad)|amp_)"),
    (KernelKind.ATTENTION, r"::\w*(attention|attn)"),
    (KernelKind.CONVOLUTIONS, r"::\w*conv(?!ert)"),
    (KernelKind.NORMALIZATION, r"::\w*((layer|batch|group|rms|instance)_norm|softmax)"),
    (
        KernelKind.PRODUCTS,
        r"^aten::(\w*_|add|b|badd?b|addb)?mm_?$|^aten::(\w*linear|matmul|mv|addmv|dot|_addmm\w+)$",
    ),
    (KernelKind.COPIES, r"^aten::(copy_|to|_to_copy|clone|contiguous|_?pin_memory|cat|stack)$"),
    (KernelKind.ELEMENTWISE, rf"^aten::({_ELEMENTWISE})(_|_backward)?$"),
)


@functools.lru_cache(maxsize=4096)
def kind_of(name: str, *, kernel: bool) -> KernelKind:
    """The kind of a kernel or of an operator, as far as its name shows."""
    for kind, pattern in _KERNELS if kernel else _OPERATORS:
        if re.search(pattern, name.lower()):
            return kind
    return KernelKind.OTHER


def is_an_operator(name: str) -> bool:
    """Whether a range on the CPU does work of its own. The others are annotations, or hold Python's time."""
    is_namespaced = re.match(r"(?!autograd::|torch::|profiler::|FSDP::)\w+::\w+$", name)
    return bool(is_namespaced) or name.startswith(("gloo:", "CompiledFunction", "## Call CompiledFxGraph"))
