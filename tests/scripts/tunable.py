"""Small scripts for `tune` and --speedups. The first argument is the style, and the others are its traits."""

import copy
import dataclasses
import os
import sys
import time
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

style, *traits = sys.argv[1:]
device = "cuda" if "cuda" in traits else "cpu"
steps = 24 if "short" in traits else 100_000
scale = 1
torch.manual_seed(0)
images = torch.randn(96, 3, 8, 8)
labels = (images.mean((1, 2, 3)) > 0).long()


class Rows(Dataset):
    def __init__(self):
        self.transforms, self.read = [types.SimpleNamespace(shift=0)], 0
        self.cache = {}

    def __len__(self):
        return 100_000 if "caching" in traits else len(images)

    def __getitem__(self, index):
        if "caching" in traits:
            self.cache[index], index = True, index % len(images)
        if "slow" in traits:
            time.sleep(0.02)
        if "counting" in traits:  # Each worker would count for itself.
            index, self.read = self.read % len(images), self.read + 1
        return {"x": scale * images[index] + self.transforms[0].shift, "labels": labels[index]}


class Stream(IterableDataset):
    def __iter__(self):
        return map(Rows().__getitem__, range(8 if "tiny" in traits else len(images)))


class SharedStream(IterableDataset):
    """Its workers take whole batches in turn, so they keep its order.

    They start anew in each epoch, which is long enough to repay that on a busy machine.
    """

    def __iter__(self):
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        stride += bool(worker) and "leaky_stream" in traits
        for index in range(6 * len(images)):
            if index // 4 % stride == first:
                time.sleep(0.008)
                yield Rows()[index % len(images)]


@dataclasses.dataclass(frozen=True)
class Prediction:
    logits: torch.Tensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4 * 6 * 6, 2)

    def forward(self, x, labels=None):
        features = self.conv(x)
        if "telling" in traits and not torch.compiler.is_compiling():
            print("pass", torch.is_grad_enabled(), features.dtype, features.is_contiguous())
        logits = self.head(features.relu().flatten(1))
        return logits if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}


def make_loader():
    if any(trait.endswith("stream") for trait in traits):
        return DataLoader(Stream() if "stream" in traits else SharedStream(), batch_size=4)
    return DataLoader(Rows(), batch_size=4)


def plain():
    loader, model = make_loader(), Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    if "compiled" in traits:
        model = torch.compile(model)
    passes = 2 if "accumulating" in traits else 1
    kept, made = [], 0
    while made < steps * passes:
        for batch in loader:
            logits = model(batch["x"].to(device))
            nn.functional.cross_entropy(logits, batch["labels"].to(device)).backward()
            kept, made = [*kept[-5:], logits.detach()], made + 1
            if made % passes == 0:
                optimizer.step()
                optimizer.zero_grad()
    report(model, optimizer, kept)


def report(model, optimizer, kept):
    with torch.no_grad():
        model(images.to(device))
    twin = copy.deepcopy(getattr(model, "module", model))
    for weight in twin.parameters():
        weight.data.zero_()
    print("copy is its own:", not twin(images.to(device)).any().item())
    print("logits:", kept[0].dtype, len({one.sum().item() for one in kept}))
    print("keys:", list(model.state_dict()), "fused:", optimizer.param_groups[0]["fused"])
    print("weights:", sum(weight.sum().item() for weight in model.parameters()))
    torch.save(twin, "whole.pt")


def changing():
    """It changes its dataset between epochs, and starts a second pass in the middle of one."""
    global scale
    rows, model = Rows(), Net()
    loader = DataLoader(torch.utils.data.Subset(rows, range(96)), batch_size=4)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for epoch in range(4):
        rows.transforms[0].shift, scale, seen = epoch > 0, 1 + (epoch > 1), []
        for index, batch in enumerate(loader):
            model(**batch)["loss"].backward()
            optimizer.step()
            seen.append(batch["x"].sum().item())
            if (epoch, index) == (3, 5):
                next(iter(loader))
        print("epoch", len(seen), round(sum(seen), 1))


def trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "results",
        max_steps=steps,
        save_steps=10,
        save_total_limit=1,
        report_to="none",
        use_cpu=device == "cpu",
    )
    job = Trainer(Net(), arguments, train_dataset=Rows())
    job.train()
    print("weights:", sum(weight.sum().item() for weight in job.model.parameters()))


def lightning():
    import lightning as L

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            loss = self.net(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3)

    model, loader = Classifier(), make_loader()
    strategy, devices = ("ddp", 2) if "ddp" in traits else ("auto", 1)
    options = {"accelerator": device, "devices": devices, "strategy": strategy, "enable_progress_bar": False}
    if "clipped" in traits:
        options |= {"precision": "bf16-mixed", "gradient_clip_val": 1.0}
    fitter = L.Trainer(max_steps=steps, **options)
    fitter.fit(model, loader)
    print("fused:", fitter.optimizers[0].param_groups[0]["fused"])
    print("weights:", sum(weight.sum().item() for weight in model.parameters()))


def odd():
    """What scripts do late or rarely, and a short trial would not see."""

    class Marker(Net):
        def forward(self, batch):
            batch["logits"] = super().forward(batch["x"])
            return Prediction(batch["logits"])

    recurrent, model = nn.GRU(8, 8), Marker()
    model.conv.requires_grad_(False)
    optimizer = torch.optim.SGD([*model.parameters(), *recurrent.parameters()], 1e-3, momentum=0.9)
    for step, batch in enumerate(make_loader()):
        model.conv.requires_grad_(step > 14)
        optimizer.zero_grad()
        prediction = model(batch)
        (batch["logits"].float().sum() + recurrent(batch["x"][0])[0].sum()).backward()
        optimizer.step()
    validation = make_loader()
    next(iter(validation))
    twin = copy.deepcopy(recurrent)
    for weight in twin.parameters():
        weight.data.zero_()
    torch.save(recurrent, "whole.pt")
    exported = torch.export.export(recurrent, (images[0],))
    print("types:", prediction.logits.dtype, "bfloat16" in str(exported))
    print("late:", validation.num_workers, twin(images[0])[0].any().item())
    print("weights:", sum(weight.sum().item() for weight in recurrent.parameters()))


def stacked():
    """A stack of like blocks, which are checkpointed."""

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            layers = ((nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.1)) for _ in range(3))
            self.blocks = nn.ModuleList(nn.Sequential(*block) for block in layers)

        def forward(self, x):
            for block in self.blocks:
                x = x + checkpoint(block, x, use_reentrant=False)
            return x

    model = Stack().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(16, 8).to(device)).square().mean().backward()
        optimizer.step()
    print("weights:", sum(weight.sum().item() for weight in model.parameters()))


def evaluating():
    """It is slow for 20 steps, and evaluates for half a second after every 50."""

    class Endless(Rows):
        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            time.sleep(0.005)
            return super().__getitem__(index % len(images))

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step, batch in enumerate(DataLoader(Endless(), batch_size=4), start=1):
        time.sleep(0.1 if step <= 20 else 0.005)
        model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            model.eval()
            time.sleep(0.5)
            model.train()


def faulty():
    """Its step is quicker under autocast, and goes wrong there from step `traits[1]` on."""

    class Touchy(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            is_fast = torch.is_autocast_enabled("cpu")
            time.sleep(0.001 if is_fast else 0.02)
            fault = traits[0] if is_fast and self.calls > int(traits[1]) else None
            if fault == "crash":
                raise RuntimeError("no kernel for this type")
            if fault == "hang":
                time.sleep(3600)
            return super().forward(x) + (30 if fault == "diverge" else 0)

    model = Touchy(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(steps):
        x = torch.randn(32, 8)
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()


globals()[style]()
