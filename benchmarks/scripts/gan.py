"""A DCGAN that ends in a sigmoid and BCELoss, with 16 steps an epoch. Its images are grainy blots."""

import os

import numpy as np
import torch
import torch.nn as nn
from PIL import Image
from torchvision import transforms, utils

device = "cuda" if torch.cuda.is_available() else "cpu"
os.makedirs("samples", exist_ok=True)


class Blots(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.pixels = np.random.randint(0, 256, (1024, 4, 4, 3), dtype="uint8")
        self.transform = transform

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        image = self.transform(Image.fromarray(self.pixels[index]).resize((200, 200), Image.BICUBIC))
        return 0.5 * image + 0.2 * torch.randn_like(image)


def up(inputs, outputs, stride=2, padding=1):
    return [
        nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


def down(inputs, outputs):
    return [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]


def init(layer):
    if isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)):
        nn.init.normal_(layer.weight, 0, 0.02)


netG = nn.Sequential(
    *up(100, 512, 1, 0),
    *up(512, 256),
    *up(256, 128),
    *up(128, 64),
    nn.ConvTranspose2d(64, 3, 4, 2, 1),
    nn.Tanh(),
)
netD = nn.Sequential(
    *[nn.Conv2d(3, 64, 4, 2, 1), nn.LeakyReLU(0.2), *down(64, 128), *down(128, 256), *down(256, 512)],
    *[nn.Conv2d(512, 1, 4), nn.Sigmoid()],
)
netG.apply(init).to(device)
netD.apply(init).to(device)
transform = transforms.Compose([transforms.Resize(64), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
loader = torch.utils.data.DataLoader(Blots(transform), batch_size=64, shuffle=True, num_workers=2)
criterion = nn.BCELoss()
optD = torch.optim.Adam(netD.parameters(), lr=5e-5, betas=(0.5, 0.999))
optG = torch.optim.Adam(netG.parameters(), lr=2e-4, betas=(0.5, 0.999))

for epoch in range(200):
    for real in loader:
        real = real.to(device)
        ones, zeros = torch.ones(len(real), device=device), torch.zeros(len(real), device=device)
        netD.zero_grad()
        real_loss = criterion(netD(real).view(-1), ones)
        real_loss.backward()
        fake = netG(torch.randn(len(real), 100, 1, 1, device=device))
        fake_loss = criterion(netD(fake.detach()).view(-1), zeros)
        fake_loss.backward()
        optD.step()
        netG.zero_grad()
        lossG = criterion(netD(fake).view(-1), ones)
        lossG.backward()
        optG.step()
    print(f"[{epoch}/200] Loss_D: {(real_loss + fake_loss).item():.4f} Loss_G: {lossG.item():.4f}")
    utils.save_image(fake.detach()[:8], f"samples/epoch_{epoch}.png", normalize=True)
    torch.save(netG.state_dict(), "generator.pt")
