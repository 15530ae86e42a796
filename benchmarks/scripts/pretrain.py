"""Pretraining a Llama of 1.1 billion weights under autocast. It keeps an 80 GB card busy, and mostly full."""

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import AutoConfig, AutoModelForCausalLM, get_cosine_schedule_with_warmup

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Blocks(Dataset):
    def __init__(self, path, length):
        self.tokens, self.length = np.memmap(path, dtype=np.uint16, mode="r"), length

    def __len__(self):
        return len(self.tokens) // self.length

    def __getitem__(self, index):
        return torch.from_numpy(self.tokens[index * self.length : (index + 1) * self.length].astype(np.int64))


config = AutoConfig.from_pretrained("data/llama")
with torch.device(device):
    model = AutoModelForCausalLM.from_config(config)
blocks = Blocks("data/llama/tokens.bin", config.max_position_embeddings)
loader = DataLoader(blocks, batch_size=6, shuffle=True, num_workers=2, pin_memory=True, drop_last=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), fused=device == "cuda")
scheduler = get_cosine_schedule_with_warmup(optimizer, 100, len(loader))

model.train()
for step, ids in enumerate(loader):
    ids = ids.to(device, non_blocking=True)
    with torch.autocast(device, dtype=torch.bfloat16):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step} loss {loss.item():.4f} lr {scheduler.get_last_lr()[0]:.2e}")
model.save_pretrained("llama")
