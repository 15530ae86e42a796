"""Trains a new head on a frozen backbone, with made-up data.

It has a bug on purpose, which docs/walks/not-learning.md finds.
"""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
CLASSES = 5
centres = torch.randn(CLASSES, 32, device=device)


def batch(size):
    labels = torch.randint(CLASSES, (size,), device=device)
    return centres[labels] + 1.5 * torch.randn(size, 32, device=device), labels


class Classifier(nn.Module):
    """Stands in for a model that was pretrained on 100 classes."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(32, 128), nn.ReLU())
        self.head = nn.Linear(128, 100)

    def forward(self, x):
        return self.head(self.backbone(x))


model = Classifier().to(device)
model.backbone.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model.head = nn.Linear(128, CLASSES).to(device)
val_x, val_labels = batch(1000)

for step in range(1, 401):
    x, labels = batch(64)
    loss = nn.functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        with torch.no_grad():
            val_acc = (model(val_x).argmax(dim=1) == val_labels).float().mean()
        print(f"step {step}/400  loss {loss.item():.4f}  val_acc {val_acc:.3f}")
