"""Training loops that are put together at random, from the parts that real ones have.

generated.py RESULTS DEVICE healthy|nan SEED...   runs each in a process of its own
"""

import contextlib
import hashlib
import json
import multiprocessing
import random
import sys
import threading

import torch
import torch._dynamo
from torch import nn

results_path, device, health, *seeds = sys.argv[1:]


class Planted(Exception):
    pass


class Fragile(torch.optim.Adam):
    """Raises inside `step` when it is told to, as Adam does when its state does not fit."""

    raises = False

    def _init_group(self, *arguments, **options):
        if self.raises:
            raise Planted
        return super()._init_group(*arguments, **options)


class Wrapping(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self, closure=None):
        return self.inner.step(closure)


def choose(seed):
    dice = random.Random(seed)
    plan = {
        "steps": dice.choice([6, 45, 150]),
        "accumulation": dice.choice([1, 1, 2, 3]),
        "optimizer": dice.choice(["adam", "adam", "fused", "wrapping", "two", "closure", "by_hand"]),
        "gradients": dice.choice(["backward", "backward", "per_sample", "grad"]),
        "scaler": dice.random() < 0.4,
        "penalty": dice.random() < 0.2,
        "raises_in": dice.choice([None, "forward", "backward", "step"]),
        "threads": dice.choice([0, 0, 0, 1, 3]),
    }
    if plan["optimizer"] in ("closure", "by_hand"):
        plan["scaler"] = False
    if plan["optimizer"] == "by_hand":
        plan |= {"accumulation": 1, "raises_in": None}
    if plan["raises_in"] == "step" and (plan["optimizer"] in ("fused", "two") or plan["scaler"]):
        plan["raises_in"] = "backward"
    plan["raises_at"] = dice.randrange(1, plan["steps"] - 1)
    nan_step = dice.choice([0, plan["steps"] - 1, plan["raises_at"], dice.randrange(plan["steps"])])
    if plan["raises_in"] == "forward" and nan_step == plan["raises_at"]:
        nan_step += 1
    plan["nan_at"] = [dice.randrange(plan["threads"] or 1), nan_step, dice.randrange(plan["accumulation"])]
    if plan["raises_in"] == "backward" and nan_step == plan["raises_at"]:
        plan["nan_at"][2] = 0
    return plan


class Trainer:
    def __init__(self, plan, number):
        self.plan, self.number, self.losses = plan, number, []
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
        self.data = torch.randn(plan["steps"], plan["accumulation"], 8, 4).to(device)
        self.weights = weights = list(self.model.parameters())
        self.fragile = None
        if plan["optimizer"] == "by_hand":
            self.optimizers = []
        elif plan["optimizer"] == "fused":
            self.optimizers = [torch.optim.AdamW(weights, 0.01, fused=True)]
        elif plan["optimizer"] == "two":
            self.optimizers = [torch.optim.SGD(weights[:2], 0.01), torch.optim.Adam(weights[2:], 0.01)]
        else:
            self.fragile = Fragile(weights, 0.01)
            self.optimizers = [Wrapping(self.fragile) if plan["optimizer"] == "wrapping" else self.fragile]
        self.scaler = torch.amp.GradScaler(device, enabled=plan["scaler"])

    def one_pass(self, step, part):
        plan, x = self.plan, self.data[step, part].clone().requires_grad_()
        raises_in = plan["raises_in"] if step == plan["raises_at"] else None
        if raises_in == "forward":
            raise Planted
        output = self.model(x)
        errors = (output[:, 0] - x.detach().sum(1)).square() / 8 / plan["accumulation"]
        if plan["penalty"]:
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
            errors = errors + slope.square().mean(1) / 100
        if health == "nan" and plan["nan_at"] == [self.number, step, part]:
            # Added, so that the gradients stay finite and no later loss gives it away.
            errors = errors + float("nan")
        if raises_in == "backward":
            errors.register_hook(raise_planted)
        if plan["gradients"] == "backward":
            self.scaler.scale(errors.sum()).backward()
        elif plan["gradients"] == "per_sample":
            self.scaler.scale(errors).backward(torch.ones_like(errors))
        else:
            gradients = torch.autograd.grad(self.scaler.scale(errors.sum()), self.weights)
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = gradient if weight.grad is None else weight.grad + gradient
        return errors.detach().sum()

    def one_step(self, step):
        parts = []

        def passes():
            self.model.zero_grad()
            parts.extend(self.one_pass(step, part) for part in range(self.plan["accumulation"]))

        if self.fragile:
            self.fragile.raises = self.plan["raises_in"] == "step" and step == self.plan["raises_at"]
        if self.plan["optimizer"] == "closure":
            self.optimizers[0].step(passes)
        else:
            passes()
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()
        if not self.optimizers:
            for weight in self.weights:
                weight.data -= 0.01 * weight.grad
        self.losses.append(sum(parts))

    def train(self):
        for step in range(self.plan["steps"]):
            with contextlib.suppress(Planted):
                self.one_step(step)


def raise_planted(gradient):
    raise Planted


def run(seed):
    plan = choose(seed)
    torch.manual_seed(seed)
    trainers = [Trainer(plan, number) for number in range(plan["threads"] or 1)]
    if plan["threads"]:
        threads = [threading.Thread(target=trainer.train) for trainer in trainers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    else:
        trainers[0].train()
    weights = torch.cat([weight.detach().flatten().cpu() for one in trainers for weight in one.weights])
    digest = hashlib.sha256(weights.numpy().tobytes() + torch.rand(1).numpy().tobytes()).hexdigest()
    losses = [repr(loss.item()) for trainer in trainers for loss in trainer.losses]
    with open(results_path, "a") as results:
        print(json.dumps({"seed": seed, "plan": plan, "digest": digest, "losses": losses}), file=results)


for seed in map(int, seeds):
    process = multiprocessing.get_context("fork").Process(target=run, args=(seed,))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode)
