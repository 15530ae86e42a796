"""standstills.py DEVICE WAY: 30 steps of a loop that cannot have trained, or that only looks so."""

import sys

import torch

device, way = sys.argv[1:]
torch.manual_seed(0)
x = torch.randn(16, 8, device=device)
model = torch.nn.Linear(8, 1, device=device, dtype=torch.bfloat16 if way == "rounds_away" else None)
rate = {"no_rate": 0.0, "late_start": 0.0, "rounds_away": 1e-9}.get(way, 0.01)
decay = 0.1 if way in ("only_decay", "late_gradients") else 0
optimizer = torch.optim.SGD(model.parameters(), rate, weight_decay=decay, fused=way != "rounds_away")
if way == "wound_forward":
    for _ in range(100):
        optimizer.step()
if way == "rebuilt":
    model = torch.nn.Linear(8, 1, device=device)
if way == "frozen":
    model.requires_grad_(False)
    x.requires_grad_()
scaler = torch.amp.GradScaler(device, enabled=way == "all_skipped")

for step in range(30):
    optimizer.zero_grad()
    out = model(x.to(model.weight.dtype)).float()
    loss = (out - 1).square().mean()
    if way == "zero":
        loss = loss * 0
    if way == "rising":
        loss = -loss.log() + step
    if way == "all_skipped":
        loss = loss + (out * 0).sqrt().sum()
    if way == "hidden_nan":
        loss = loss.nan_to_num()
    if way == "detached":
        loss = loss.detach().requires_grad_()
    if way == "late_gradients" and step < 28:
        loss = loss * 0
    if way == "no_backward":
        print(f"step {step} loss {loss.item() + step % 3:.3f}")
    else:
        scaler.scale(loss).backward()
    if way == "only_decay":
        optimizer.zero_grad(set_to_none=False)
    if way == "cleared_too_early":
        optimizer.zero_grad()
    if way == "hidden_nan" and step == 10:
        model.bias.grad.fill_(torch.nan)
    if way == "late_start" and step == 28:
        optimizer.param_groups[0]["lr"] = 0.01
    if way != "never_stepped":
        scaler.step(optimizer)
        scaler.update()
