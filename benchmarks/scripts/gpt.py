"""A small GPT that is already compiled and in bf16. It learns the characters of Python's own source."""

import argparse
import inspect

import torch
import torch.nn as nn
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
block_size, batch_size, width, heads, layers = 256, 64, 384, 6, 6
torch.manual_seed(1337)
torch.backends.cuda.matmul.allow_tf32 = True
data = torch.tensor(list(inspect.getsource(argparse).encode("ascii", "ignore")))


def get_batch():
    starts = torch.randint(len(data) - block_size - 1, (batch_size,))
    rows = torch.stack([data[i : i + block_size + 1] for i in starts])
    if device == "cuda":
        rows = rows.pin_memory().to(device, non_blocking=True)
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.drop = nn.Dropout(0.2)

    def forward(self, x):
        b, t, c = x.shape
        q, k, v = (one.view(b, t, heads, -1).transpose(1, 2) for one in self.qkv(self.norm1(x)).split(c, 2))
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2 if self.training else 0, is_causal=True)
        x = x + self.drop(self.proj(y.transpose(1, 2).reshape(b, t, c)))
        return x + self.drop(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(block_size, width)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)

    def forward(self, x, y):
        x = self.tokens(x) + self.positions(torch.arange(x.shape[1], device=x.device))
        logits = self.head(self.norm(self.blocks(x)))
        return logits, F.cross_entropy(logits.flatten(0, 1), y.flatten())


model = GPT().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1)
model = torch.compile(model)

for step in range(5000):
    x, y = get_batch()
    with torch.autocast(device, dtype=torch.bfloat16):
        logits, loss = model(x, y)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    if step % 10 == 0:
        print(f"iter {step}: loss {loss.item():.4f}")
torch.save(model.state_dict(), "gpt.pt")
