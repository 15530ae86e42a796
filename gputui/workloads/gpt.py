"""The `gpt` workload: a small GPT that learns to predict the next byte of Python source."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gputui.config.schema import GptParams
from gputui.protocol.facts import Facts
from gputui.workloads.base import Batch, Context, Training, adamw, source_bytes


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh"))
        return out


class Gpt(nn.Module):
    def __init__(self, params: GptParams) -> None:
        super().__init__()
        self.tokens = nn.Embedding(params.vocab_size, params.width)
        self.positions = nn.Embedding(params.seq_len, params.width)
        self.blocks = nn.Sequential(*(Block(params.width, params.heads) for _ in range(params.layers)))
        self.norm = nn.LayerNorm(params.width, bias=False)
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                # What writes to the residual stream starts smaller, so the stream does not grow with depth.
                shrink = math.sqrt(2 * params.layers) if "_out" in name else 1
                nn.init.normal_(weight, std=0.02 / shrink)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.tokens(ids) + self.positions.weight
        if torch.is_autocast_enabled(ids.device.type):
            # Autocast alone would keep the residual stream in fp32, which doubles the norms' traffic.
            hidden = hidden.to(torch.get_autocast_dtype(ids.device.type))
        hidden = self.blocks(hidden)
        return F.linear(self.norm(hidden), self.tokens.weight)


def next_byte_loss(model: nn.Module, text: Tensor) -> Tensor:
    ids = text.long()
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def _flops_per_token(model: Gpt, params: GptParams) -> float:
    """The FLOPs of the forward and backward passes, with attention counted in full, as MFU usually is."""
    weights = sum(weight.numel() for weight in model.parameters()) - model.positions.weight.numel()
    return 6 * weights + 12 * params.layers * params.width * params.seq_len


def build(params: GptParams, context: Context) -> Training:
    device = context.device
    dtype = context.usable_dtype(params.dtype)
    context.sender.facts(Facts(dtype=dtype))
    with device:
        model = Gpt(params)
    windows = source_bytes(at_least=2 * params.seq_len).to(device).unfold(0, params.seq_len + 1, 1)

    def batch() -> Batch:
        return (windows[torch.randint(len(windows), (params.batch_size,), device=device)],)

    return Training(
        model=model,
        batch=batch,
        loss=next_byte_loss,
        optimizer=adamw(model.parameters(), params.lr, betas=(0.9, 0.95)),
        autocast=torch.bfloat16 if dtype == "bf16" else None,
        items_per_step=params.batch_size * params.seq_len,
        item="tokens",
        flops_per_step=params.batch_size * params.seq_len * _flops_per_token(model, params),
    )
