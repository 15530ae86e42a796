"""timm's small ViT on folders of JPEGs, with AMP, augmentation, 8 workers and a validation each epoch."""

import timm
import torch
import torch.nn as nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

epochs = 20
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
torch.backends.cudnn.benchmark = True

to_tensor = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
augment = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
crop = [transforms.Resize(256), transforms.CenterCrop(224)]
train_set = datasets.ImageFolder("data/photos/train", transforms.Compose(augment + to_tensor))
val_set = datasets.ImageFolder("data/photos/val", transforms.Compose(crop + to_tensor))
train_loader = DataLoader(train_set, batch_size=64, shuffle=True, num_workers=8, pin_memory=True)
val_loader = DataLoader(val_set, batch_size=64, num_workers=8, pin_memory=True)

model = timm.create_model("vit_small_patch16_224", num_classes=len(train_set.classes), drop_path_rate=0.1)
model.to(device)
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)
scaler = torch.amp.GradScaler(device)

for epoch in range(epochs):
    model.train()
    running_loss = 0.0
    for images, labels in train_loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast(device):
            loss = criterion(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        running_loss += loss.item() * len(images)
    scheduler.step()

    model.eval()
    correct = 0
    with torch.no_grad(), torch.autocast(device):
        for images, labels in val_loader:
            correct += (model(images.to(device)).argmax(1) == labels.to(device)).sum().item()
    print(f"epoch {epoch} loss {running_loss / len(train_set):.4f} val_acc {correct / len(val_set):.4f}")
torch.save(model.state_dict(), "vit.pt")
