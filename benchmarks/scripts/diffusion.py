"""A denoising diffusion model for MNIST: a U-Net with attention, and a moving average of its weights."""

import copy
import math

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from torchvision.utils import save_image

T = 1000
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
betas = torch.linspace(1e-4, 0.02, T, device=device)
alpha_bars = torch.cumprod(1 - betas, dim=0)


class TimeEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(64, 256), nn.SiLU(), nn.Linear(256, 256))

    def forward(self, t):
        angles = t[:, None] * torch.exp(-math.log(10000) * torch.arange(32, device=t.device) / 31)
        return self.mlp(torch.cat([angles.sin(), angles.cos()], dim=1))


class ResBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))
        self.time = nn.Linear(256, outputs)
        self.second = nn.Sequential(
            nn.GroupNorm(8, outputs), nn.SiLU(), nn.Dropout(0.1), nn.Conv2d(outputs, outputs, 3, 1, 1)
        )
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, time):
        return self.second(self.first(x) + self.time(F.silu(time))[:, :, None, None]) + self.skip(x)


class Attention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(8, channels)
        self.attention = nn.MultiheadAttention(channels, 4, batch_first=True)

    def forward(self, x):
        h = self.norm(x).flatten(2).transpose(1, 2)
        h, _ = self.attention(h, h, h)
        return x + h.transpose(1, 2).reshape(x.shape)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.stem = TimeEmbedding(), nn.Conv2d(1, 64, 3, padding=1)
        self.downs = nn.ModuleList([ResBlock(64, 64), ResBlock(64, 128), ResBlock(128, 256)])
        self.mid1, self.attention, self.mid2 = ResBlock(256, 256), Attention(256), ResBlock(256, 256)
        self.ups = nn.ModuleList([ResBlock(512, 128), ResBlock(256, 64), ResBlock(128, 64)])
        self.out = nn.Sequential(nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 1, 3, padding=1))

    def forward(self, x, t):
        time, x, skips = self.time(t), self.stem(x), []
        for block in self.downs:
            skips.append(block(x, time))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.mid2(self.attention(self.mid1(x, time)), time)
        for block in self.ups:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1), time)
        return self.out(x)


@torch.no_grad()
def sample(network, count):
    x = torch.randn(count, 1, 32, 32, device=device)
    for t in reversed(range(T)):
        noise = network(x, torch.full((count,), t, device=device))
        x = (x - betas[t] / (1 - alpha_bars[t]).sqrt() * noise) / (1 - betas[t]).sqrt()
        if t > 0:
            x += betas[t].sqrt() * torch.randn_like(x)
    return x


transform = transforms.Compose([transforms.Resize(32), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
loader = DataLoader(datasets.MNIST("data", transform=transform), batch_size=64, shuffle=True, num_workers=4)
model = UNet().to(device)
ema = copy.deepcopy(model).eval().requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-4)

for epoch in range(20):
    for step, (images, _) in enumerate(loader):
        images = images.to(device)
        t, noise = torch.randint(T, (len(images),), device=device), torch.randn_like(images)
        kept = alpha_bars[t].view(-1, 1, 1, 1)
        loss = F.mse_loss(model(kept.sqrt() * images + (1 - kept).sqrt() * noise, t), noise)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
            average.data = 0.995 * average.data + 0.005 * weight.data
        if step % 100 == 0:
            print(f"epoch {epoch} step {step} loss {loss.item():.4f}")
    if epoch % 5 == 4:
        save_image(sample(ema, 16), f"samples_{epoch}.png", nrow=4, normalize=True)
        torch.save(ema.state_dict(), "ddpm.pt")
