"""ResNet-50 in fp32, with 4 workers. The images are JPEGs of ImageNet's size: noise, tinted by class."""

import io

import numpy as np
import torch
import torch.nn as nn
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

device = "cuda" if torch.cuda.is_available() else "cpu"


class Photos(Dataset):
    def __init__(self, transform):
        self.transform = transform
        self.files = []
        for label in range(100):
            tint = np.array([label % 5, label // 5 % 5, label // 25]) * 35
            pixels = np.random.randint(0, 100, (120, 160, 3)) + tint
            file = io.BytesIO()
            Image.fromarray(pixels.astype("uint8")).resize((500, 375)).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self):
        return 500_000

    def __getitem__(self, index):
        label = index % 100
        return self.transform(Image.open(io.BytesIO(self.files[label])).convert("RGB")), label


transform = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
loader = DataLoader(Photos(transform), batch_size=128, shuffle=True, num_workers=4)
model = models.resnet50(num_classes=100).to(device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)

for epoch in range(10):
    model.train()
    for i, (images, labels) in enumerate(loader):
        images, labels = images.to(device), labels.to(device)
        loss = criterion(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if i % 20 == 0:
            print(f"epoch {epoch} step {i} loss {loss.item():.4f}")
    torch.save(model.state_dict(), "resnet.pt")
