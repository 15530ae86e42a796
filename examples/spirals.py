"""Tells three spiral arms apart with a small MLP. The points are made up."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def spirals(count):
    arm, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = 2 * torch.pi * arm / 3 + 5 * radius + 0.3 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


loader = DataLoader(TensorDataset(*spirals(6400)), batch_size=64, shuffle=True)
val_points, val_arms = (tensor.to(device) for tensor in spirals(1000))
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for epoch in range(1, 6):
    model.train()
    for points, arms in loader:
        loss = nn.functional.cross_entropy(model(points.to(device)), arms.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        logits = model(val_points)
    val_loss = nn.functional.cross_entropy(logits, val_arms)
    val_acc = (logits.argmax(dim=1) == val_arms).float().mean()
    print(f"epoch {epoch}/5  val_loss {val_loss:.4f}  val_acc {val_acc:.3f}")
