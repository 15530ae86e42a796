"""A model and a training loop with places for traps. It is in float32 and smooth, so rounding stays small."""

import random
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

STEPS, ROWS, WIDTH, CLASSES = 40, 8, 16, 5
LATE = range(20, 33)
"""When a late change can come: replay has long begun, and steps are left for a mistake to show in."""
IGNORED = -100


@dataclass(frozen=True)
class Trap:
    lay: object
    needs: frozenset
    breaks: frozenset

    def goes_with(self, other):
        return not (self.needs & other.breaks or self.breaks & other.needs)


TRAPS = {}


def trap(lay=None, *, needs="", breaks="", takes=""):
    """Lists a function that changes a scene. One that breaks what another needs is not mixed with it.

    copies       the model can be copied and pickled
    grad         `autograd.grad`, second derivatives, and a backward pass in eval mode work
    true_grads   `.grad` is not scaled
    features     the input is a tensor of floats, which the model leaves as it is
    new_groups   the optimizer can be given more weights

    What a trap takes, such as the input or the update, it both needs and breaks.
    """
    if lay is None:
        return partial(trap, needs=needs, breaks=breaks, takes=takes)
    TRAPS[lay.__name__] = Trap(
        lay, frozenset(f"{needs} {takes}".split()), frozenset(f"{breaks} {takes}".split())
    )
    return lay


class Layer(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        for name, value in attributes.items():
            setattr(self, name, value)

    def branch(self, x):
        return torch.tanh(self.linear(x))

    def forward(self, x):
        return x + 0.5 * self.branch(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer())
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.layers(x))


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), ignore_index=IGNORED)


class Scene:
    def __init__(self, seed, names, device):
        torch.manual_seed(seed)
        self.device, self.data = device, torch.Generator().manual_seed(seed)
        self.model, self.step, self.passes = Net(), 0, 1
        self.others, self.extra_weights, self.schedulers = {}, [], []
        self.handlers, self.logs, self.watched = defaultdict(list), defaultdict(list), {}
        self.scaler = torch.amp.GradScaler(device, enabled=False)
        self.rows = lambda: ROWS
        self.chance = random.Random(seed)
        # With so large an epsilon, a gradient that is only rounding moves nothing.
        self.optimizer_for = self.chance.choice(
            [
                partial(torch.optim.SGD, lr=0.02, momentum=0.8, weight_decay=0.02),
                partial(torch.optim.Adam, lr=0.003, eps=1e-3),
                partial(torch.optim.AdamW, lr=0.003, eps=1e-3, weight_decay=0.1),
                partial(torch.optim.AdamW, lr=0.003, eps=1e-3, amsgrad=True),
                partial(torch.optim.Adadelta, lr=0.3, eps=1e-4),
            ]
        )
        for name in names:
            # Each has its own chance, so that it stays the same when others are taken out.
            self.chance = random.Random(f"{seed} {name}")
            TRAPS[name].lay(self)
        # Only now, because a library that a trap imports may draw from these.
        random.seed(seed)
        np.random.seed(seed)

    # For traps to call.

    def add(self, layer):
        layers = self.model.layers
        layers.insert(self.chance.randint(0, len(layers)), layer)
        return layer

    def on(self, event):
        """Decorates a handler. That of "loss" gets the batch and the output, and may return a term to add."""
        return self.handlers[event].append

    def late(self, change, undo=None):
        """Makes a change before one late step, and undoes it one or a few steps on."""
        step = self.chance.choice(LATE)
        self.on(f"step {step}")(change)
        if undo:
            self.on(f"step {step + self.chance.choice([1, 5])}")(undo)

    def sometimes(self):
        """Gives a function that says whether this is one of the steps on which something happens."""
        late = self.chance.choice(LATE)
        steps = self.chance.choice([range(0, STEPS, 3), range(0, STEPS, 16), [late], range(late, STEPS)])
        return lambda: self.step in steps

    def schedule(self, assign):
        """Calls `assign` with numbers between 0.4 and 1: on each step, from a late one, or once or twice."""
        assign(1.0)
        kind = self.chance.choice(["always", "from late", "once", "and back"])
        if kind in ("once", "and back"):
            self.late(lambda: assign(0.5), (lambda: assign(1.0)) if kind == "and back" else None)
        else:
            first = 0 if kind == "always" else self.chance.choice(LATE)
            self.on("step")(lambda: self.step >= first and assign(1 - self.step / 70))

    def log(self, name, value):
        """Keeps the very object, which must not change afterwards."""
        self.logs[name].append(value)

    def randn(self, *shape):
        return torch.randn(*shape, generator=self.data).to(self.device)

    def randint(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.data).to(self.device)

    def weights(self):
        return [*self.model.parameters(), *self.extra_weights]

    # For traps to replace.

    def batch(self):
        """The model's input, and the labels."""
        x = self.randn(self.rows(), WIDTH)
        return x, x[:, :CLASSES].argmax(1)

    def call(self, model, inputs):
        return model(inputs)

    def criterion(self, output, labels):
        return cross_entropy(output, labels)

    def make_optimizers(self):
        return [self.optimizer_for(self.weights())]

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def backward(self, loss):
        self.scaler.scale(loss).backward()

    def update(self):
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)

    # The run.

    def announce(self, event, *arguments):
        return [handler(*arguments) for handler in self.handlers[event]]

    def loss_on(self, batch, model=None):
        return self.criterion(self.call(model or self.model, batch[0]), batch[1])

    def one_pass(self):
        inputs, labels = batch = self.batch()
        output = self.call(self.model, inputs)
        loss = self.criterion(output, labels)
        loss = sum((term for term in self.announce("loss", batch, output) if term is not None), loss)
        self.backward(loss / self.passes)
        self.log("loss", loss.detach().clone())

    def train(self):
        self.announce("built")
        for module in (self.model, *self.others.values()):
            module.to(self.device)
        self.optimizers = self.make_optimizers()
        self.announce("start")
        for self.step in range(STEPS):
            self.announce("step")
            self.announce(f"step {self.step}")
            self.zero_grad()
            for _ in range(self.passes):
                self.one_pass()
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            self.announce("gradients")
            self.update()
            self.scaler.update()
            for scheduler in self.schedulers:
                scheduler.step()
            self.announce("updated")

    def outcome(self):
        """All that the script could see at its end, by name, with the logs first."""
        found = {"logs": dict(self.logs)} | {name: read() for name, read in self.watched.items()}
        for name, module in {"model": self.model, **self.others}.items():
            found[name] = {
                "state": module.state_dict(),
                "grad": {key: weight.grad for key, weight in module.named_parameters()},
                "requires_grad": {key: weight.requires_grad for key, weight in module.named_parameters()},
                "training": {key: part.training for key, part in module.named_modules()},
            }
        found["optimizers"] = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        found["lr"] = [group["lr"] for optimizer in self.optimizers for group in optimizer.param_groups]
        found["scale"] = self.scaler.get_scale()
        found["generators"] = {
            "python": repr(random.getstate()),
            "numpy": repr([np.asarray(part).tolist() for part in np.random.get_state()]),
            "cpu": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if self.device == "cuda" else None,
        }
        return dict(flattened("", found))


def flattened(name, value):
    if isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(f"{name}/{key}" if name else key, part)
    elif isinstance(value, torch.Tensor):
        yield name, value.detach().to_dense().cpu().clone()
    else:
        yield name, torch.tensor(value) if isinstance(value, float) else value
