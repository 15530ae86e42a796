"""reporting.py JOB [OPTION...]: jobs that print and log their own metrics, each in its usual way.

Each writes what it reported to told.json, as {name: [[step, value], ...]}.
"""

import atexit
import json
import os
import sys
from collections import defaultdict

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

job, *options = sys.argv[1:]
device = "cuda" if "cuda" in options else "cpu"
told = defaultdict(list)
torch.manual_seed(0)
# A quarter of the labels are noise, which a wide model learns by heart.
inputs = torch.randn(640, 32)
labels = (inputs @ torch.randn(32, 4)).argmax(1)
labels[::4] = torch.randint(4, (160,))
training, validation = TensorDataset(inputs[:320], labels[:320]), TensorDataset(inputs[320:], labels[320:])


@atexit.register
def write_what_was_told():
    with open("told.json", "w") as file:
        json.dump(told, file)


def classifier():
    return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4))


def trackers():
    """One metric goes to every tracker and to the terminal, and each tracker has one of its own."""
    import mlflow
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    writer = SummaryWriter("board")
    wandb.init(mode="disabled" if "disabled" in options else "offline")
    model = classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    print("Settings: lr=0.01, batch_size=32, dropout=0.1")
    for epoch in range(1, 7):
        for x, y in DataLoader(training, 32):
            optimizer.zero_grad()
            functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        with torch.no_grad():
            logits = model(inputs[320:].to(device)).cpu()
        loss = functional.cross_entropy(logits, labels[320:])
        if "nan" in options and epoch == 4:
            loss *= torch.nan
        spread, top = logits.std().item(), logits.max().item()
        writer.add_scalar("Loss/validation", loss, epoch)
        writer.add_scalars("logits", {"spread": spread}, epoch)
        wandb.log({"val": {"loss": loss}, "top": top, "seen": epoch * 320, "note": "fine", "width": 256})
        mlflow.log_metrics({"valid_loss": loss.item(), "low": logits.min().item()}, step=epoch)
        mlflow.log_metric("twice", 2 * top, step=epoch)
        if "nan" not in options:
            print(f"Epoch {epoch}/6 - val_loss: {loss:.3f} - deviation: {spread:.3f} <<{epoch * epoch}>>")
        told["val_loss"].append([10 * epoch, loss.item()])
        told["top"].append([10 * epoch, top])


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = classifier()

        def forward(self, x, labels):
            logits = self.net(x)
            return {"loss": functional.cross_entropy(logits, labels), "logits": logits}

    class Tell(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            for ours, theirs in (("val_loss", "eval_loss"), ("eval_accuracy",) * 2, ("logged_loss", "loss")):
                if theirs in logs:
                    told[ours].append([state.global_step, logs[theirs]])

    arguments = TrainingArguments(
        "out",
        num_train_epochs=8,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        learning_rate=2e-2,
        eval_strategy="epoch",
        save_steps=25,
        logging_steps=5,
        report_to=["tensorboard"],
        use_cpu=device == "cpu",
    )
    rows = [{"x": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]
    Trainer(
        Model(),
        arguments,
        train_dataset=rows[:320],
        eval_dataset=rows[320:],
        callbacks=[Tell()],
        compute_metrics=lambda seen: {"accuracy": (seen.predictions.argmax(1) == seen.label_ids).mean()},
    ).train(resume_from_checkpoint="out/checkpoint-25" if "resume" in options else None)


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr = classifier(), 2e-2

        def training_step(self, batch, index):
            loss = functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("train_loss", loss, on_step=True, on_epoch=True)
            return loss

        def validation_step(self, batch, index):
            logits = self.net(batch[0])
            self.log("val/loss", functional.cross_entropy(logits, batch[1]), prog_bar=True, on_step=True)
            self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean(), logger=False)

        def on_train_epoch_end(self):
            for ours, theirs in (("val_loss", "val/loss"), ("val_acc",) * 2, ("train_loss_epoch",) * 2):
                told[ours].append([self.global_step, self.trainer.callback_metrics[theirs].item()])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    saver = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    fitter = lightning.Trainer(
        max_epochs=8, accelerator=device, devices=1, callbacks=[saver], log_every_n_steps=3
    )
    model, loaders = Model(), (DataLoader(training, 32), DataLoader(validation, 100))
    if "lr_find" in options:
        lightning.pytorch.tuner.Tuner(fitter).lr_find(model, *loaders, max_lr=30, update_attr=False)
        told.clear()
    fitter.fit(model, *loaders, ckpt_path="saved/epoch=2.ckpt" if "resume" in options else None)


def by_iterations():
    """As nanoGPT does it: no loader, an estimate now and then, and a counter from 0."""
    model, first = classifier().to(device), 0
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    if "resume" in options:
        saved = torch.load("ckpt.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["iter"]

    def loss_on(start):
        rows = start + torch.randint(320, (64,))
        return functional.cross_entropy(model(inputs[rows].to(device)), labels[rows].to(device))

    @torch.no_grad()
    def estimate_loss():
        model.eval()
        losses = [torch.stack([loss_on(start) for _ in range(5)]).mean() for start in (0, 320)]
        model.train()
        return losses

    for number in range(first, first + 101):
        if number % 20 == 0:
            train, val = estimate_loss()
            print(f"step {number}: train loss {train:.4f}, val loss {val:.4f}")
            told["val_loss"].append([number, round(val.item(), 4)])
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter": number}, "ckpt.pt"
            )
        loss = loss_on(0) * (torch.nan if "nan" in options and number == first + 50 else 1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if number % 10 == 0:
            print(f"iter {number}: loss {loss.item():.4f}, time 1.00ms, mfu -100.00%")
            told["logged_loss"].append([number + 1, round(loss.item(), 4)])


def episodes():
    """REINFORCE, with episodes that grow. Each move takes a scripted 2 ms."""
    import time

    from pacing import script_the_clock

    policy = nn.Linear(4, 2).to(device)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    if device == "cpu":
        script_the_clock()
    for episode in range(1, 121):
        chosen, rewards = [], []
        policy.eval()
        for _ in range(5 + episode + episode % 7):
            actions = torch.distributions.Categorical(logits=policy(torch.randn(4, device=device)))
            chosen.append(actions.log_prob(actions.sample()))
            rewards.append(1.0)
            time.sleep(0.002 if device == "cpu" else 0)
        policy.train()
        optimizer.zero_grad()
        (-torch.stack(chosen) * torch.tensor(rewards, device=device).cumsum(0)).sum().backward()
        optimizer.step()
        if episode % 10 == 0 and "quiet" not in options:
            print(f"Episode {episode}/120\tLast reward: {sum(rewards):.2f}")
            told["last_reward"].append([episode, sum(rewards)])


def planned():
    """A loop that is cut off after 50 steps, and whose options show how long it was to be."""
    from tqdm import tqdm

    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedulers = torch.optim.lr_scheduler
    each_step = schedulers.OneCycleLR(optimizer, 0.1, 200) if "cycle" in options else None
    if "warm_up" in options:
        each_step = schedulers.LinearLR(optimizer, total_iters=60)
    each_epoch = schedulers.CosineAnnealingLR(optimizer, 10) if "cosine" in options else None
    loader, steps = DataLoader(training, 16), 0
    whole = tqdm(total=200, mininterval=0) if "whole_bar" in options else None
    for epoch in tqdm(range(10), desc="Epochs", mininterval=0) if "outer_bar" in options else range(10):
        if "heading" in options:
            print(f"Epoch {epoch + 1}/10")
        for x, y in tqdm(loader, mininterval=0) if "inner_bar" in options else loader:
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            steps += 1
            if each_step:
                each_step.step()
            if whole:
                whole.update()
            if steps == (15 if "at_once" in options else 50):
                os._exit(9)
        if each_epoch:
            each_epoch.step()


def pausing():
    """Of each epoch's 100 scripted ms: 10 for data, 40 for the steps, 35 to evaluate and 15 to save."""
    import time

    from pacing import script_the_clock

    class Slow(nn.Linear):
        def forward(self, x):
            time.sleep(0.002 * scale if torch.is_grad_enabled() else 0.007 * scale)
            return super().forward(x)

    class SlowFile:
        def __reduce__(self):
            time.sleep(0.015 * scale)
            return int, ()

    def collate(rows):
        time.sleep(0.0005 * scale if torch.is_grad_enabled() else 0)
        return torch.utils.data.default_collate(rows)

    model, scale = Slow(32, 4).to(device), 4
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if device == "cpu":
        script_the_clock()
    for _ in range(12):
        if "never_eval" not in options:
            model.train()
        for x, y in DataLoader(training, 16, collate_fn=collate):
            optimizer.zero_grad()
            functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        if "never_eval" not in options:
            model.eval()
        print("Evaluating, with a best val loss of 9.5 so far")
        with torch.no_grad():
            batches = zip(inputs[320:].split(64), labels[320:].split(64), strict=True)
            if "no_loader" not in options:
                batches = DataLoader(validation, 64)
            loss = sum(functional.cross_entropy(model(x.to(device)), y.to(device)) for x, y in batches) / 5
        print(f"val loss {loss:.6f}")
        torch.save([model.state_dict(), SlowFile()], "model.pt")
        if "drawing" in options:
            time.sleep(0.1 * scale)


globals()[job]()
