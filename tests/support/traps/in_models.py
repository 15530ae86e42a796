"""Traps in a model's code, and what scripts do to a model in mid-run."""

import argparse
import copy
import io
import os
import random
import types
from functools import partial

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from support.traps.scene import CLASSES, WIDTH, Layer, trap

GAIN, CALLS = 1.0, 0
ARGS, SETTINGS, HISTORY = argparse.Namespace(gain=1.0), {"model": {"gain": 1.0}}, []
constants = types.ModuleType("constants")


def global_gain():
    return GAIN


class Scaled(Layer):
    """Its subclasses differ in where they find their factor."""

    def forward(self, x):
        return x + self.factor() * self.branch(x)


# Values that a schedule changes.


class ByAttribute(Layer):
    def forward(self, x):
        return x + self.gain * self.branch(x)


class ByClass(ByAttribute):
    gain = 1.0


class ByProperty(ByAttribute):
    @property
    def gain(self):
        return self._gain**2


class ByGlobal(Layer):
    def forward(self, x):
        return x + GAIN * self.branch(x)


class ByHelper(Scaled):
    def factor(self):
        return global_gain()


class ByGlobalObjects(Scaled):
    def factor(self):
        return ARGS.gain * SETTINGS["model"]["gain"] * constants.GAIN


class ByVariable(Scaled):
    def factor(self):
        return float(os.environ["TRAP_GAIN"])


class ByConfig(Scaled):
    def factor(self):
        return self.config.loss.gain


class Slotted:
    __slots__ = ("gain",)


class ByEntry(Scaled):
    def factor(self):
        return self.gains[self.key]


class ByArray(Scaled):
    def factor(self):
        return float(self.gains[-1])


class ByFlag(Layer):
    def forward(self, x):
        return x + self.branch(x) if self.mode == "on" else x - self.branch(x)


@trap
def attribute(s):
    s.schedule(partial(setattr, s.add(ByAttribute()), "gain"))


@trap
def class_attribute(s):
    s.add(ByClass())
    s.schedule(partial(setattr, ByClass, "gain"))


@trap
def attribute_that_hides_the_classes(s):
    layer = s.add(ByClass())
    ByClass.gain = 1.0
    s.late(lambda: setattr(layer, "gain", 0.5))


@trap
def attribute_behind_a_property(s):
    s.schedule(partial(vars(s.add(ByProperty())).__setitem__, "_gain"))


@trap
def flag(s):
    layer = s.add(ByFlag(mode="on"))
    s.late(lambda: setattr(layer, "mode", "off"), lambda: setattr(layer, "mode", "on"))


@trap
def global_variable(s):
    s.add(ByGlobal())
    s.schedule(partial(globals().__setitem__, "GAIN"))


@trap
def global_in_a_helper(s):
    s.add(ByHelper())
    s.schedule(partial(globals().__setitem__, "GAIN"))


@trap
def inside_a_global(s):
    s.add(ByGlobalObjects())
    ARGS.gain = SETTINGS["model"]["gain"] = constants.GAIN = 1.0
    place, key = s.chance.choice(
        [(vars(ARGS), "gain"), (SETTINGS["model"], "gain"), (vars(constants), "GAIN")]
    )
    s.schedule(partial(place.__setitem__, key))


@trap
def environment_variable(s):
    s.add(ByVariable())
    s.schedule(lambda value: os.environ.update(TRAP_GAIN=str(value)))


@trap(breaks="copies")
def closure(s):
    gain = 1.0

    class Closed(Layer):
        def forward(self, x):
            return x + gain * self.branch(x)

    def assign(value):
        nonlocal gain
        gain = value

    s.add(Closed())
    s.schedule(assign)


@trap(breaks="copies")
def callable_attribute(s):
    state = {}
    s.add(Scaled(factor=lambda: state["gain"]))
    s.schedule(partial(state.__setitem__, "gain"))


@trap
def config_object(s):
    config = types.SimpleNamespace(loss=s.chance.choice([argparse.Namespace, Slotted])())
    s.add(ByConfig(config=config))
    s.schedule(partial(setattr, config.loss, "gain"))


@trap
def entry(s):
    gains, key = s.chance.choice([({}, "gain"), ([1.0, 1.0], 1)])
    s.add(ByEntry(gains=gains, key=key))
    s.schedule(partial(gains.__setitem__, key))


@trap
def numpy_array(s):
    layer = s.add(ByArray(gains=np.ones(s.chance.choice([1, 5000]))))
    s.schedule(partial(layer.gains.__setitem__, -1))


@trap
def numpy_scalar(s):
    layer = s.add(ByAttribute())
    s.schedule(lambda value: setattr(layer, "gain", np.float32(value)))


@trap
def cpu_tensor(s):
    gain = s.add(ByAttribute(gain=torch.tensor(1.0))).gain
    # Only the first of these moves the tensor's version.
    s.schedule(s.chance.choice([gain.fill_, gain.data.fill_, gain.numpy().fill]))


@trap
def device_tensor_that_is_replaced(s):
    layer = s.add(ByAttribute())
    s.schedule(lambda value: setattr(layer, "gain", torch.tensor(value, device=s.device)))


@trap
def buffer_that_is_filled(s):
    layer = s.add(ByAttribute())
    layer.register_buffer("gain", torch.ones(()))
    s.schedule(lambda value: layer.gain.fill_(value))


@trap
def dropout_rate(s):
    layer = s.add(nn.Dropout())
    s.schedule(lambda value: setattr(layer, "p", 0.4 * (value - 0.3)))


class Reversal(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -Reversal.strength * gradient


class Reversed(Layer):
    def forward(self, x):
        return x + 0.2 * Reversal.apply(self.branch(x))


@trap
def value_that_only_backward_reads(s):
    s.add(Reversed())
    s.schedule(partial(setattr, Reversal, "strength"))


# Random numbers.


class Drawing(Scaled):
    def factor(self):
        match self.source:
            case "python":
                return random.uniform(0.2, 1)
            case "numpy":
                return np.random.beta(2, 2)
            case "torch":
                return torch.rand(()).item()
            case random.Random() | np.random.Generator():
                return self.source.random()
        return torch.rand((), generator=self.source, device=self.source.device)


class RarelySkipped(Layer):
    def forward(self, x):
        return x if self.training and random.random() < 0.08 else super().forward(x)


class Noisy(Layer):
    def forward(self, x):
        return super().forward(x) + 0.1 * torch.randn(x.shape, device=self.draws_on).to(x.device)


@trap
def python_random(s):
    s.add(Drawing(source="python"))


@trap
def numpy_random(s):
    s.add(Drawing(source="numpy"))


@trap
def cpu_random(s):
    s.add(s.chance.choice([Drawing(source="torch"), Noisy(draws_on="cpu")]))


@trap
def own_python_generator(s):
    s.add(Drawing(source=s.chance.choice([random.Random, np.random.default_rng])(1)))


@trap(breaks="copies")
def own_torch_generator(s):
    generator = torch.Generator(s.chance.choice(["cpu", s.device])).manual_seed(1)
    s.add(Drawing(source=generator))
    s.watched["own generator"] = generator.get_state


@trap
def layer_drop(s):
    s.add(RarelySkipped())


@trap
def device_noise(s):
    s.add(Noisy(draws_on=s.device))


@trap
def dropout(s):
    s.add(nn.Dropout(0.2))


@trap
def seeding_again(s):
    s.add(nn.Dropout(0.2))
    s.late(lambda: torch.manual_seed(7))


# What a forward pass leaves behind.


class Counting(Layer):
    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (0.7 if self.calls > self.warm_up else 1)


class CountingGlobally(Layer):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return super().forward(x)


class Appending(Layer):
    def forward(self, x):
        (HISTORY if self.history is None else self.history).append(x.detach().mean())
        return super().forward(x)


class Stashing(Layer):
    def forward(self, x):
        branch = self.branch(x)
        self.penalty = branch.square().mean()
        return x + branch


class Averaging(Layer):
    def __init__(self, way):
        super().__init__(way=way)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            mean = 0.8 * self.mean + 0.2 * x.detach().flatten(0, -2).mean(0)
            if self.way == "in place":
                self.mean.copy_(mean)
            elif self.way == "data":
                self.mean.data = mean
            else:
                self.mean = mean
        return super().forward(x - self.mean)


class Queueing(Layer):
    def __init__(self):
        super().__init__(position=0)
        self.register_buffer("queue", torch.zeros(7, WIDTH))

    def forward(self, x):
        self.queue[self.position] = x.detach().flatten(0, -2)[0]
        self.position = (self.position + 1) % len(self.queue)
        return super().forward(x + self.queue.mean(0))


class Caching(Layer):
    def forward(self, x):
        if self.table is None:
            self.table = torch.linspace(0, self.end, WIDTH, device=x.device)
        return super().forward(x + self.table)


class Clamping(Layer):
    def forward(self, x):
        self.linear.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


@trap
def counter(s):
    layer = s.add(Counting(calls=0, warm_up=s.chance.choice([27, 10**6])))
    s.watched["calls"] = lambda: layer.calls


@trap
def global_counter(s):
    global CALLS
    CALLS = 0
    s.add(CountingGlobally())
    s.watched["global calls"] = lambda: CALLS


@trap
def appended_list(s):
    HISTORY.clear()
    layer = s.add(Appending(history=s.chance.choice([None, []])))
    s.watched["history"] = lambda: layer.history or HISTORY


@trap(breaks="copies")
def loss_kept_in_an_attribute(s):
    layer = s.add(Stashing())
    s.on("loss")(lambda *_: layer.penalty)


@trap
def running_mean(s):
    s.add(Averaging(s.chance.choice(["in place", "data", "assigned"])))


@trap
def queue(s):
    s.add(Queueing())


@trap
def cache_that_is_dropped(s):
    layer = s.add(Caching(table=None, end=1.0))
    s.late(lambda: vars(layer).update(table=None, end=-1.0))


@trap
def weights_clamped_in_forward(s):
    s.add(Clamping())


# Hooks.


@trap(breaks="copies")
def forward_hook(s):
    layer, handles = s.add(Layer()), []
    hook = s.chance.choice(
        [
            lambda: layer.register_forward_hook(lambda _, __, output: 0.8 * output),
            lambda: layer.linear.register_forward_pre_hook(lambda _, inputs: (0.5 * inputs[0],)),
        ]
    )
    s.late(lambda: handles.append(hook()), lambda: handles.pop().remove())


@trap(breaks="copies")
def hook_that_is_removed(s):
    s.late(s.add(Layer()).register_forward_hook(lambda _, __, output: 0.8 * output).remove)


@trap(breaks="copies")
def hook_that_keeps_activations(s):
    layer, kept = s.add(Layer()), {}
    layer.linear.register_forward_hook(lambda _, __, output: kept.update(features=output))
    s.on("loss")(lambda *_: 0.1 * kept["features"].square().mean())
    s.on("updated")(lambda: s.log("features", kept["features"].detach()))


@trap(breaks="copies")
def backward_hook(s):
    layer = s.add(Layer())

    def hook(_, __, gradients):
        s.log("backward hook", gradients[0].detach().norm())

    s.late(lambda: layer.linear.register_full_backward_hook(hook))


@trap
def hook_on_all_modules(s):
    layer, handles = s.add(Layer()), []

    def hook(module, _, output):
        return 0.5 * output if module is layer.linear else None

    s.late(
        lambda: handles.append(nn.modules.module.register_module_forward_hook(hook)),
        lambda: handles.pop().remove(),
    )


@trap
def hook_on_a_weight(s):
    layer = s.add(Layer())

    def hook(gradient):
        s.log("weight hook", gradient.detach().norm())
        return 0.3 * gradient

    s.chance.choice([s.late, s.on("start")])(lambda: layer.linear.weight.register_hook(hook))


@trap
def hook_after_accumulation(s):
    layer = s.add(Layer())

    def hook(weight):
        s.log("accumulated", weight.grad.detach().norm())

    s.chance.choice([s.late, s.on("start")])(
        lambda: layer.linear.bias.register_post_accumulate_grad_hook(hook)
    )


class Hooking(Layer):
    def forward(self, x):
        branch = self.branch(x)
        if branch.requires_grad:
            branch.register_hook(self.keep)
        return x + branch

    def keep(self, gradient):
        self.norms.append(gradient.detach().norm())


@trap
def hook_made_in_forward(s):
    layer = s.add(Hooking(norms=[]))
    s.watched["norms"] = lambda: layer.norms


# Changes to the model.


@trap
def freezing(s):
    layer = s.add(Layer())
    s.late(lambda: layer.requires_grad_(False), s.chance.choice([None, lambda: layer.requires_grad_(True)]))


@trap
def unfreezing(s):
    layer = s.add(Layer()).requires_grad_(False)
    s.late(lambda: setattr(layer.linear.weight, "requires_grad", True))


@trap
def average_swapped_in(s):
    averages, now = {}, s.sometimes()

    def swap():
        for weight in s.model.parameters():
            weight.data, averages[weight] = averages[weight], weight.data

    @s.on("updated")
    def follow():
        for weight in s.model.parameters():
            averages[weight] = 0.9 * averages.get(weight, weight.data) + 0.1 * weight.data
        if now():
            swap()
            with torch.no_grad():
                s.log("loss of the average", s.loss_on(s.batch()))
            swap()


@trap
def data_assigned(s):
    weight, now = s.add(Layer()).linear.weight, s.sometimes()
    s.on("updated")(lambda: now() and setattr(weight, "data", 0.9 * weight.data))


@trap
def vector_to_parameters(s):
    layer = s.add(Layer())

    @s.late
    def shrink():
        vector = nn.utils.parameters_to_vector(layer.parameters()).detach()
        nn.utils.vector_to_parameters(0.5 * vector, layer.parameters())


@trap
def moved_away_and_back(s):
    layer = s.add(Layer())
    s.late(lambda: layer.to("cpu", torch.float64).to(s.device, torch.float32))


@trap
def rolling_back(s):
    saved = {}
    s.on("step 12")(lambda: saved.update(copy.deepcopy(s.model.state_dict())))
    s.late(lambda: s.model.load_state_dict(saved, strict=False))


@trap
def state_assigned(s):
    layer = s.add(Layer())
    s.late(lambda: layer.load_state_dict({key: -one for key, one in layer.state_dict().items()}, assign=True))


def train_too(s, weights):
    s.optimizers[0].add_param_group({"params": list(weights)})


@trap(needs="new_groups")
def replaced_layer(s):
    layer = s.add(Layer())

    @s.late
    def replace():
        layer.linear = nn.Linear(WIDTH, WIDTH).to(s.device)
        train_too(s, layer.parameters())


@trap(needs="new_groups")
def replaced_weight(s):
    layer = s.add(Layer())

    @s.late
    def replace():
        layer.linear.weight = nn.Parameter(0.2 * s.randn(WIDTH, WIDTH))
        train_too(s, [layer.linear.weight])


@trap
def appended_layer(s):
    s.late(lambda: s.model.layers.append(nn.Tanh()))


@trap(breaks="copies")
def forward_patched(s):
    layer = s.add(Layer())
    s.late(lambda: setattr(layer, "forward", lambda x: x - layer.branch(x)))


class Patched(Layer):
    pass


@trap
def method_patched_on_the_class(s):
    s.add(Patched())
    Patched.branch = Layer.branch
    s.late(lambda: setattr(Patched, "branch", lambda self, x: torch.sin(2 * self.linear(x))))


@trap(breaks="copies")
def pruning(s):
    from torch.nn.utils import prune

    layer = s.add(Layer())
    s.late(lambda: prune.random_unstructured(layer.linear, "weight", 0.5))


@trap
def part_in_eval_mode(s):
    part = s.add(nn.Sequential(nn.Dropout(0.2), Averaging("in place")))
    s.late(s.chance.choice([part, *part]).eval, s.chance.choice([None, part.train]))


@trap(needs="copies")
def teacher_copied(s):
    s.late(lambda: s.others.update(teacher=copy.deepcopy(s.model).eval().requires_grad_(False)))

    @s.on("loss")
    def compare(batch, _):
        if "teacher" in s.others:
            with torch.no_grad():
                s.log("teacher", s.loss_on(batch, s.others["teacher"]))


@trap(needs="copies")
def saved_whole(s):
    @s.late
    def save_and_load():
        file = io.BytesIO()
        torch.save(s.model, file)
        s.log("the file needs gputui", b"gputui." in file.getvalue())
        s.others["loaded"] = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        s.loss_on(s.batch(), s.others["loaded"]).backward()


# Layers.


class Normed(Layer):
    def forward(self, x):
        return x + 0.5 * self.norm(self.linear(x).flatten(0, -2)).view_as(x)


class Convolving(Layer):
    def forward(self, x):
        return x + torch.tanh(self.conv(x.reshape(-1, 1, 4, 4))).mean(1).view(x.shape)


class Recurrent(Layer):
    def forward(self, x):
        # With no time in the input, its rows stand in for that.
        return x + self.rnn(self.branch(x))[0]


class Attending(Layer):
    def forward(self, x):
        heads = self.linear(x).view(-1, x.shape[-2], 2, WIDTH // 2).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=self.rate, is_causal=True)
        return x + 0.5 * mixed.transpose(1, 2).reshape(x.shape)


class Checkpointed(Layer):
    def forward(self, x):
        if self.way == "sequential":
            return checkpoint_sequential(self.inner, 2, self.branch(x), use_reentrant=False) + x
        return checkpoint(self.inner, self.branch(x), use_reentrant=self.way == "reentrant") + x


class CheckpointedFirst(Layer):
    def forward(self, x):
        return x + checkpoint(self.branch, x.detach(), use_reentrant=True)


class Reading(Layer):
    def forward(self, x):
        return x + self.branch(x) / (1 + x.abs().mean().item())


class Branching(Layer):
    def forward(self, x):
        return x - self.branch(x) if self.gate > 0.7 else x + self.branch(x)


class Routing(Layer):
    def forward(self, x):
        rows = x.flatten(0, -2)
        chosen = torch.rand(len(rows), device=x.device) < 0.5
        return rows.index_put((chosen,), self.branch(rows[chosen])).view_as(x)


class Forgiving(Layer):
    def forward(self, x):
        try:
            size = float(x.detach().abs().mean())
        except Exception:
            size = 0.0
        return x + self.branch(x) / (1 + size)


class SwitchingGrad(Layer):
    def forward(self, x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.learning):
            branch = self.branch(x)
        return x + branch


@trap
def batch_norm(s):
    s.add(Normed(norm=nn.BatchNorm1d(WIDTH, eps=0.1)))


@trap
def batch_norm_with_a_plain_mean(s):
    s.add(Normed(norm=nn.BatchNorm1d(WIDTH, eps=0.1, momentum=None)))


@trap
def convolution(s):
    s.add(Convolving(conv=nn.Conv2d(1, 4, 3, padding=1)))


@trap(breaks="copies")
def spectral_norm(s):
    s.chance.choice([nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])(s.add(Layer()).linear)


@trap(breaks="grad")
def lstm_with_dropout(s):
    s.add(Recurrent(rnn=nn.LSTM(WIDTH, WIDTH, 2, dropout=0.3, batch_first=True)))


@trap(breaks="grad")
def gru(s):
    s.add(Recurrent(rnn=nn.GRU(WIDTH, WIDTH, batch_first=True)))


@trap(breaks="grad")
def attention(s):
    s.add(Attending(rate=s.chance.choice([0.0, 0.2])))


@trap
def tied_weights(s):
    first, second = s.add(Layer()), s.add(Layer())
    second.linear.weight = first.linear.weight


@trap
def shared_layer(s):
    s.add(s.add(Layer()))


@trap
def unused_weights(s):
    s.add(Layer(spare=nn.Linear(WIDTH, CLASSES)))


@trap
def weight_outside_the_model(s):
    gains = [torch.ones(WIDTH, device=s.device, requires_grad=True)]
    s.add(ByEntry(gains=gains, key=0))
    s.extra_weights += gains
    s.watched["outside"] = lambda: gains


@trap
def checkpointing(s):
    inner = nn.Sequential(Layer(), nn.Dropout(0.2), Layer())
    s.add(Checkpointed(inner=inner, way=s.chance.choice(["plain", "sequential"])))


@trap(breaks="grad")
def reentrant_checkpointing(s):
    s.add(Checkpointed(inner=nn.Sequential(Layer(), nn.Dropout(0.2)), way="reentrant"))


@trap
def checkpointed_batch_norm(s):
    """Its statistics move twice in a step, as the layer runs twice."""
    s.add(
        Checkpointed(inner=nn.Sequential(Normed(norm=nn.BatchNorm1d(WIDTH, eps=0.1)), Layer()), way="plain")
    )


@trap(breaks="grad")
def checkpoint_that_gives_no_gradient(s):
    """A reentrant checkpoint whose input needs no gradient does not train its weights."""
    s.add(CheckpointedFirst())


@trap
def item_in_forward(s):
    s.add(Reading())


@trap
def item_in_a_try(s):
    s.add(Forgiving())


@trap
def branch_on_a_tensor(s):
    layer = s.add(Branching())
    layer.register_buffer("gate", torch.ones(()))
    s.schedule(lambda value: layer.gate.fill_(value))


@trap
def rows_picked_by_a_mask(s):
    s.add(Routing())


@trap
def no_grad_in_forward(s):
    layer = s.add(SwitchingGrad(learning=False))
    s.late(lambda: setattr(layer, "learning", True))
