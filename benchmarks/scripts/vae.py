"""The classic variational autoencoder for MNIST, with a test and a sheet of samples after each epoch."""

import os

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from torchvision.utils import save_image

torch.manual_seed(1)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
os.makedirs("results", exist_ok=True)

options = {"batch_size": 128, "num_workers": 1, "pin_memory": True}
train_loader = DataLoader(datasets.MNIST("data", transform=transforms.ToTensor()), shuffle=True, **options)
test_loader = DataLoader(datasets.MNIST("data", train=False, transform=transforms.ToTensor()), **options)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(784, 400)
        self.to_mean, self.to_logvar = nn.Linear(400, 20), nn.Linear(400, 20)
        self.expand, self.to_pixels = nn.Linear(20, 400), nn.Linear(400, 784)

    def encode(self, x):
        h = F.relu(self.hidden(x))
        return self.to_mean(h), self.to_logvar(h)

    def decode(self, z):
        return torch.sigmoid(self.to_pixels(F.relu(self.expand(z))))

    def forward(self, x):
        mean, logvar = self.encode(x.view(-1, 784))
        std = torch.exp(0.5 * logvar)
        return self.decode(mean + std * torch.randn_like(std)), mean, logvar


def elbo_loss(reconstruction, x, mean, logvar):
    error = F.binary_cross_entropy(reconstruction, x.view(-1, 784), reduction="sum")
    divergence = -0.5 * torch.sum(1 + logvar - mean.pow(2) - logvar.exp())
    return error + divergence


model = VAE().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train(epoch):
    model.train()
    total = 0
    for i, (data, _) in enumerate(train_loader):
        data = data.to(device)
        optimizer.zero_grad()
        reconstruction, mean, logvar = model(data)
        loss = elbo_loss(reconstruction, data, mean, logvar)
        loss.backward()
        total += loss.item()
        optimizer.step()
        if i % 10 == 0:
            print(f"Train Epoch: {epoch} [{i}/{len(train_loader)}]\tLoss: {loss.item() / len(data):.6f}")
    print(f"Epoch: {epoch} Average loss: {total / len(train_loader.dataset):.4f}")


def test(epoch):
    model.eval()
    total = 0
    with torch.no_grad():
        for i, (data, _) in enumerate(test_loader):
            data = data.to(device)
            reconstruction, mean, logvar = model(data)
            total += elbo_loss(reconstruction, data, mean, logvar).item()
            if i == 0:
                pairs = torch.cat([data[:8], reconstruction.view(-1, 1, 28, 28)[:8]])
                save_image(pairs.cpu(), f"results/reconstruction_{epoch}.png", nrow=8)
    print(f"Test set loss: {total / len(test_loader.dataset):.4f}")


if __name__ == "__main__":
    for epoch in range(1, 31):
        train(epoch)
        test(epoch)
        with torch.no_grad():
            samples = model.decode(torch.randn(64, 20).to(device)).cpu()
            save_image(samples.view(64, 1, 28, 28), f"results/sample_{epoch}.png")
