"""A small CNN with transforms and 1 worker. The digits are noisy patterns, of MNIST's size."""

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms


class Digits(torch.utils.data.Dataset):
    def __init__(self, size, transform):
        patterns = np.random.RandomState(0).randint(0, 40, (10, 28, 28), dtype="uint8")
        self.labels = np.random.randint(0, 10, size)
        self.images = patterns[self.labels] + np.random.randint(0, 200, (size, 28, 28), dtype="uint8")
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.dropout = nn.Dropout(0.25)
        self.fc1 = nn.Linear(9216, 128)
        self.fc2 = nn.Linear(128, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
        x = F.relu(self.fc1(torch.flatten(self.dropout(x), 1)))
        return F.log_softmax(self.fc2(x), dim=1)


def train(model, device, loader, optimizer, epoch):
    model.train()
    for i, (data, target) in enumerate(loader):
        data, target = data.to(device), target.to(device)
        optimizer.zero_grad()
        loss = F.nll_loss(model(data), target)
        loss.backward()
        optimizer.step()
        if i % 10 == 0:
            print(f"Epoch {epoch} [{i}/{len(loader)}] Loss: {loss.item():.6f}")


def test(model, device, loader):
    model.eval()
    correct = 0
    with torch.no_grad():
        for data, target in loader:
            correct += (model(data.to(device)).argmax(1) == target.to(device)).sum().item()
    print(f"Test accuracy: {correct / len(loader.dataset):.4f}")


def main():
    torch.manual_seed(1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    transform = transforms.Compose(
        [transforms.RandomRotation(5), transforms.ToTensor(), transforms.Normalize((0.5,), (0.25,))]
    )
    train_loader = torch.utils.data.DataLoader(Digits(60_000, transform), 64, shuffle=True, num_workers=1)
    test_loader = torch.utils.data.DataLoader(Digits(2_000, transform), 1000)
    model = Net().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    for epoch in range(1, 15):
        train(model, device, train_loader, optimizer, epoch)
        test(model, device, test_loader)
        torch.save(model.state_dict(), "cnn.pt")


if __name__ == "__main__":
    main()
