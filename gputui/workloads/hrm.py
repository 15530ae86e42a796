"""The `hrm` workload: the Hierarchical Reasoning Model (arXiv 2506.21734) memorizes one random batch."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gputui.config.schema import HrmParams
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.workloads.base import DTYPES, Compiler, Context, Training, adamw
from gputui.workloads.tiers import Tiers

VOCABULARY = 32
ROPE_BASE = 10_000

Weights = list[list[Tensor]]
"""For each block: qkv, attention out, gate and up, down."""


def rms_norm(h: Tensor) -> Tensor:
    """RMS normalization with no gain. torch computes it in fp32 whatever the input's dtype."""
    return F.rms_norm(h, h.shape[-1:], eps=1e-5)


def block(h: Tensor, weights: list[Tensor], cos: Tensor, signed_sin: Tensor) -> Tensor:
    qkv, out, gate_up, down = weights
    head_dim = cos.shape[-1]
    qk, v = F.linear(h, qkv).unflatten(-1, (3, -1, head_dim)).split([2, 1], dim=2)
    q, k = torch.addcmul(qk * cos, qk.roll(head_dim // 2, -1), signed_sin).unbind(2)
    attended = F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.squeeze(2).transpose(1, 2)
    )
    h = rms_norm(h + F.linear(attended.transpose(1, 2).flatten(2), out))
    gate, up = F.linear(h, gate_up).chunk(2, dim=-1)
    return rms_norm(h + F.linear(F.silu(gate) * up, down))


def _matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) / math.sqrt(columns))


def _level(params: HrmParams) -> nn.ModuleList:
    width = params.width
    hidden = math.ceil(width * 8 / 3 / 256) * 256
    shapes = ((3 * width, width), (width, width), (2 * hidden, width), (width, hidden))
    return nn.ModuleList(nn.ParameterList(_matrix(*shape) for shape in shapes) for _ in range(params.layers))


class Hrm(nn.Module):
    starts: Tensor
    cos: Tensor
    signed_sin: Tensor

    def __init__(self, params: HrmParams) -> None:
        super().__init__()
        self.params = params
        self.block: Callable[..., Tensor] = block
        self.embedding = _matrix(VOCABULARY, params.width)
        self.low, self.high = _level(params), _level(params)
        self.head = _matrix(VOCABULARY, params.width)
        # With one halting step its output decides nothing, so it gets no gradient.
        self.halting = nn.Linear(params.width, 2)
        nn.init.zeros_(self.halting.weight)
        nn.init.constant_(self.halting.bias, -5)
        self.register_buffer("starts", torch.randn(2, params.width))
        head_dim = params.width // params.heads
        angles = torch.outer(
            torch.arange(params.seq_len), ROPE_BASE ** -(torch.arange(0, head_dim, 2) / head_dim)
        )
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1)[:, None, None])
        self.register_buffer("signed_sin", torch.cat([-angles.sin(), angles.sin()], -1)[:, None, None])

    def forward(self, ids: Tensor, dtype: torch.dtype, tiers: Tiers | None) -> Tensor:
        # Cast once a step, where autocast would cast at each of the 24 uses of a block.
        low, high = (
            [[weight.to(dtype) for weight in layer.parameters()] for layer in level]
            for level in (self.low, self.high)
        )
        rope = self.cos.to(dtype), self.signed_sin.to(dtype)

        def update(h: Tensor, level: Weights, tiers: Tiers | None = None) -> Tensor:
            for weights in level:
                with tiers.block(resident=[*weights, *rope]) if tiers else nullcontext():
                    h = self.block(h, weights, *rope)
            return h

        x = (F.embedding(ids, self.embedding) * math.sqrt(self.params.width)).to(dtype)
        z_low, z_high = self.starts.to(dtype)
        with torch.no_grad():
            for done in range(1, self.params.h_cycles * self.params.l_cycles):
                z_low = update(z_low + z_high + x, low)
                if done % self.params.l_cycles == 0:
                    z_high = update(z_high + z_low, high)
        z_low = update(z_low + z_high + x, low, tiers)
        z_high = update(z_high + z_low, high, tiers)
        return F.linear(z_high, self.head.to(dtype))


def loss(model: nn.Module, ids: Tensor, labels: Tensor, *, dtype: torch.dtype, tiers: Tiers | None) -> Tensor:
    return F.cross_entropy(model(ids, dtype, tiers).float().flatten(0, 1), labels.flatten())


def _flops_per_token(model: Hrm, params: HrmParams) -> float:
    """The FLOPs of a step for each token. Two updates have a backward pass, which costs two forward ones."""
    level = (
        2 * sum(weight.numel() for weight in model.low.parameters())
        + 4 * params.layers * params.width * params.seq_len
    )
    return level * (params.h_cycles * (params.l_cycles + 1) + 2 * 2) + 6 * model.head.numel()


def build(params: HrmParams, context: Context) -> Training:
    dtype = context.usable_dtype(params.dtype)
    context.sender.facts(Facts(dtype=dtype))
    with context.device:
        model = Hrm(params)
        ids, labels = torch.randint(VOCABULARY, (2, params.batch_size, params.seq_len))
    tiers = Tiers(context.device, blocks=2 * params.layers) if params.tiered else None
    if tiers and context.device.type != "cuda":
        context.sender.notice(
            Topic.TIERS_IN_RAM, "Without a CUDA card both tiers are in RAM, so tiering saves nothing."
        )

    def compile_parts(compiler: Compiler) -> None:
        model.block = compiler(block)

    return Training(
        model=model,
        batch=lambda: (ids, labels),
        loss=partial(loss, dtype=DTYPES[dtype], tiers=tiers),
        cpu_loss=partial(loss, dtype=torch.float32, tiers=None),
        optimizer=adamw(model.parameters(), params.lr),
        items_per_step=ids.numel(),
        item="tokens",
        flops_per_step=ids.numel() * _flops_per_token(model, params),
        unused_parameters=True,
        compile_parts=compile_parts,
        readings=tiers.readings if tiers else dict,
    )
