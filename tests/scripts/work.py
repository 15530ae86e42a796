"""Loops whose tokens, samples, FLOPs and parameters are known.

work.py DEVICE NAME          trains, and prints a hash of the losses and of the RNG's state
work.py DEVICE --bare NAME…  prints the same for each, with the true figures

It can be imported too. A loop yields each step's loss, samples and tokens. The true FLOPs come from
torch's FlopCounterMode, in a second run with `plain` set: with no compiling, checkpoints, fused attention
or evaluation.
"""

import copy
import hashlib
import itertools
import json
import os
import random
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

DEVICE, STEPS, VOCABULARY, WIDTH = "cpu", 45, 50, 32
LOOPS, SIZES, plain = {}, {}, False


def loop(function):
    LOOPS[function.__name__] = function
    return function


def adam(model, *others):
    weights = [weight for one in (model, *others) for weight in one.parameters()]
    SIZES["parameters"] = sum(weight.numel() for weight in weights if weight.requires_grad)
    SIZES["total_parameters"] = sum(weight.numel() for weight in weights)
    return torch.optim.Adam(weights, 3e-3)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def ids(*shape):
    return torch.randint(VOCABULARY, shape).to(DEVICE)


def noise(*shape):
    return torch.randn(shape).to(DEVICE)


def mlp(*widths):
    layers = [one for a, b in itertools.pairwise(widths) for one in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).to(DEVICE)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp, self.drop = mlp(WIDTH, 4 * WIDTH, WIDTH), nn.Dropout(0.1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.drop(self.mlp(x))


class Gpt(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.positions, self.words = nn.Embedding(128, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight, self.reentrant = self.words.weight, None if plain else reentrant
        self.checkpoints_reentrantly = reentrant
        self.to(DEVICE)

    def forward(self, tokens):
        x = self.positions(torch.arange(tokens.shape[1], device=DEVICE)) + self.words(tokens)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def train_gpt(model, lengths=(48,), passes=1, wrap=None, amp=False):
    optimizer, draw = adam(model), random.Random(0)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8, enabled=amp)
    run = wrap(model) if wrap and not plain else model
    for step in range(STEPS):
        if step % 10 == 1 and not plain:
            model.eval()
            with torch.no_grad():
                for _ in range(5):
                    run(ids(4, 48))
            model.train()
        tokens = 0
        for _ in range(passes):
            batch = ids(4, draw.choice(lengths))
            with torch.autocast(DEVICE, torch.bfloat16, enabled=amp):
                loss = run(batch) / passes
            scaler.scale(loss).backward()
            tokens += batch.numel()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss.item(), 4 * passes, tokens


def frozen(model, *names):
    for name, weight in model.named_parameters():
        weight.requires_grad_(not name.startswith(names))
    return model


class Adapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.down, self.up = layer, mlp(WIDTH, 4), mlp(4, layer.out_features)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def with_lora(model):
    for block in model.requires_grad_(False).blocks:
        block.qkv = Adapter(block.qkv)
    if model.checkpoints_reentrantly:
        model.words.register_forward_hook(lambda module, inputs, result: result.requires_grad_())
    return model


def compile_blocks(model):
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return model


def compiler(**options):
    return lambda model: torch.compile(model, **options)


LENGTHS, LOWER_LAYERS = range(8, 120), ("positions", "words", "blocks.0")
LOOPS |= {
    "gpt": lambda: train_gpt(Gpt()),
    "lengths": lambda: train_gpt(Gpt(), LENGTHS, passes=3, amp=True),
    "checkpointed": lambda: train_gpt(Gpt(reentrant=False)),
    "reentrant": lambda: train_gpt(Gpt(reentrant=True), passes=2),
    "partly_frozen": lambda: train_gpt(frozen(Gpt(), *LOWER_LAYERS), LENGTHS),
    "lora": lambda: train_gpt(with_lora(Gpt(reentrant=False)), LENGTHS),
    "lora_reentrant": lambda: train_gpt(with_lora(Gpt(reentrant=True)), LENGTHS, passes=2),
    "compiled": lambda: train_gpt(
        Gpt(reentrant=False), LENGTHS, passes=2, wrap=compiler(backend="aot_eager")
    ),
    "compiled_frozen": lambda: train_gpt(frozen(Gpt(), *LOWER_LAYERS), wrap=compiler(backend="eager")),
    "compiled_blocks": lambda: train_gpt(Gpt(), wrap=compile_blocks),
    "inductor": lambda: train_gpt(Gpt(), wrap=compiler(), amp=True),
    "graphed": lambda: train_gpt(Gpt(), wrap=compiler(mode="reduce-overhead")),
}


def convolutions():
    layers = [nn.Conv2d(3, 8, 5, 2, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, padding="same")]
    return nn.Sequential(*layers, nn.ConvTranspose2d(16, 4, 2, 2), nn.AdaptiveAvgPool2d(2), nn.Flatten()).to(
        DEVICE
    )


@loop
def images():
    model = nn.Sequential(convolutions(), mlp(16, 4))
    optimizer = adam(model)
    for _ in range(STEPS):
        yield update(optimizer, model(noise(6, 3, 16, 16)).square().mean()), 6, None


class PaddedFirst(nn.Conv2d):
    def forward(self, x):
        return super().forward(functional.pad(x, (1, 1, 1, 1)))


@loop
def frozen_stem():
    model = frozen(nn.Sequential(PaddedFirst(3, 64, 3), nn.Flatten(), mlp(64 * 16, 1)).to(DEVICE), "0")
    optimizer = adam(model)
    for step in range(STEPS):
        rows = 2 if step % 10 == 9 else 6
        yield update(optimizer, model(noise(rows, 3, 4, 4)).square().mean()), rows, None


@loop
def checkpointed_segments():
    model = mlp(16, 32, 32, 32, 4)
    optimizer = adam(model)
    for _ in range(STEPS):
        x = noise(6, 16).requires_grad_()
        result = model(x) if plain else checkpoint_sequential(model, 3, x, use_reentrant=True)
        yield update(optimizer, result.square().mean()), 6, None


@loop
def backbone():
    body, head = convolutions().eval(), mlp(16, 4)
    optimizer = adam(head)
    for _ in range(STEPS):
        with torch.no_grad():
            features = body(noise(6, 3, 16, 16))
        yield update(optimizer, head(features).square().mean()), 6, None


@loop
def unfreezing():
    model = frozen(mlp(64, 64, 64, 2), "0", "2")
    optimizer = adam(model)
    for step in range(STEPS):
        model.requires_grad_(True) if step == 4 else None
        yield update(optimizer, model(noise(6, 64)).square().mean()), 6, None


@loop
def by_hand():
    model = mlp(8, 32, 1)
    for _ in range(STEPS):
        loss = model(noise(12, 8)).square().mean()
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        yield loss.item(), 12, None


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(VOCABULARY, 16), nn.LSTM(16, 24, num_layers=2)
        self.head = nn.Linear(24, 3)

    def forward(self, tokens):
        return self.head(self.lstm(self.words(tokens))[0][-1])


@loop
def sequence_first():
    model = Recurrent().to(DEVICE)
    optimizer = adam(model)
    SIZES["flops_per_step"] = 6 * (35 * 5 * 4 * 24 * (16 + 3 * 24) + 5 * 24 * 3)
    for _ in range(STEPS):
        yield update(optimizer, model(ids(35, 5)).square().mean()), 5, 35 * 5


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell = nn.Embedding(VOCABULARY, 16).requires_grad_(False), nn.RNNCell(16, 16)

    def forward(self, tokens):
        state = torch.zeros(len(tokens), 16, device=DEVICE, requires_grad=True)
        for word in self.words(tokens).unbind(1):
            state = self.cell(word, state)
        return state


@loop
def unrolled():
    model, draw = Unrolled().to(DEVICE), random.Random(0)
    optimizer = adam(model)
    for _ in range(STEPS):
        batch = ids(4, draw.randint(2, 20))
        yield update(optimizer, model(batch).square().mean()), 4, batch.numel()


@loop
def bag_of_words():
    words, head = nn.Embedding(VOCABULARY, 8).to(DEVICE), mlp(8, 2)
    optimizer = adam(words, head)
    for _ in range(STEPS):
        yield update(optimizer, head(words(ids(5, 7)).mean(1)).square().mean()), 5, 35


@loop
def recommender():
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Flatten(), mlp(6 * 8, 16, 1)).to(DEVICE)
    optimizer = adam(model)
    for _ in range(STEPS):
        yield update(optimizer, model(ids(20, 6)).square().mean()), 20, None


@loop
def gan():
    maker, judge, labels = mlp(8, 64, 16), mlp(16, 32, 1), nn.Embedding(VOCABULARY, 8).to(DEVICE)
    for_maker, for_judge = adam(maker, labels), adam(judge)
    adam(maker, labels, judge)
    for _ in range(STEPS):
        made = maker(labels(ids(10)) + noise(10, 8))
        loss = functional.softplus(-judge(noise(10, 16))) + functional.softplus(judge(made.detach()))
        update(for_judge, loss.mean())
        yield update(for_maker, functional.softplus(-judge(made)).mean()), 10, None


@loop
def convolutional_gan():
    maker = nn.Sequential(nn.ConvTranspose2d(8, 8, 4), nn.ReLU(), nn.ConvTranspose2d(8, 3, 2, 2)).to(DEVICE)
    judge = convolutions()
    for_maker, for_judge = adam(maker), adam(judge)
    adam(maker, judge)
    for _ in range(STEPS):
        with torch.no_grad():
            made = maker(noise(4, 8, 1, 1))
        update(for_judge, judge(made).mean() - judge(noise(4, 3, 8, 8)).mean())
        judge.requires_grad_(False)
        yield update(for_maker, -judge(maker(noise(4, 8, 1, 1))).mean()), 4, None
        judge.requires_grad_(True)


@loop
def adversarial():
    model = mlp(8, 32, 1)
    optimizer = adam(model)
    for _ in range(STEPS):
        x = noise(6, 8).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().mean(), x)
        yield update(optimizer, model(x.detach() + slope.sign()).square().mean()), 6, None


@loop
def q_learning():
    agent = nn.Module()
    agent.net = mlp(4, 32, 2)
    optimizer = adam(agent)
    agent.old_net = copy.deepcopy(agent.net)
    for step in range(STEPS):
        for _ in range(0 if plain else step % 3):
            agent.net(noise(1, 4)).argmax()  # It acts with gradients on, as many scripts do.
        with torch.no_grad():
            goal = agent.old_net(noise(16, 4))
        yield update(optimizer, (agent.net(noise(16, 4)) - goal).square().mean()), 16, None


@loop
def episodes():
    policy = mlp(4, 32, 2)
    optimizer = adam(policy)
    for step in range(STEPS):
        chances = [policy(noise(1, 4)).log_softmax(-1)[0, 0] for _ in range(20 + step)]
        yield update(optimizer, -torch.stack(chances).sum()), None, None


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 900)
        self.body = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)

    def forward(self, source, target):
        return self.head(self.body(self.words(source), self.words(target)))


@loop
def two_lengths():
    model, draw = Translator().to(DEVICE), random.Random(0)
    optimizer = adam(model)
    # With `warn_only`, the backward pass of a card's fused attention is free to differ from run to run.
    torch.use_deterministic_algorithms(DEVICE == "cuda")
    for _ in range(STEPS):
        source, target = ids(4, draw.randint(20, 90)), ids(4, draw.randint(5, 30))
        yield update(optimizer, model(source, target).square().mean()), 4, source.numel() + target.numel()


@loop
def resized():
    model = nn.Sequential(convolutions(), mlp(16, 512, 512, 4))
    optimizer = adam(model)
    for step in range(STEPS):
        side = 8 if step < 5 else 24
        yield update(optimizer, model(noise(6, 3, side, side)).square().mean()), 6, None


@loop
def contrastive():
    left, right = mlp(8, 8), mlp(8, 8)
    optimizer = adam(left, right)
    for step in range(STEPS):
        rows = 20 if step < 5 else 20 + 3 * step
        yield update(optimizer, (left(noise(rows, 8)) @ right(noise(rows, 8)).T).square().mean()), rows, None


class Skipping(nn.Sequential):
    draw = random.Random()

    def forward(self, x):
        for place, layer in enumerate(self):
            x = layer(x) if place < 2 or self.draw.random() < 0.5 else x
        return x


@loop
def dropped_layers():
    model = frozen(Skipping(*(mlp(32, 32, 32) for _ in range(5))), "0")
    model.draw.seed(0)
    optimizer = adam(model)
    for _ in range(STEPS):
        yield update(optimizer, model(noise(6, 32)).square().mean()), 6, None


class Masked(nn.Sequential):
    def forward(self, x, chosen):
        return self[1](self[0](x)[chosen])


@loop
def masked():
    model = Masked(mlp(8, 8), mlp(8, 500))
    optimizer = adam(model)
    for step in range(STEPS):
        chosen = torch.arange(40, device=DEVICE) < (4 if step < 5 else 30)
        yield update(optimizer, model(noise(40, 8), chosen).square().mean()), 40, None


@loop
def same_batch_twice():
    model = Gpt()
    optimizer = adam(model)
    for _ in range(STEPS):
        batch = ids(4, 16)
        model(batch).backward()
        yield update(optimizer, model(batch)), None, None


@loop
def two_draws_of_dropout():
    model = Gpt()
    optimizer = adam(model)
    for _ in range(STEPS):
        batch, other = ids(4, 16), ids(4, 16)
        yield update(optimizer, model(batch) + model(other) + model(batch)), None, None


@loop
def slices_of_a_batch():
    model, batch = Gpt(), ids(8, 16)
    optimizer = adam(model)
    for _ in range(STEPS):
        model(batch[:4]).backward()
        loss = model(batch[4:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), 8, 8 * 16


@loop
def chunked_loss():
    body, head = mlp(8, 16), mlp(16, 64)
    optimizer = adam(body, head)
    for _ in range(STEPS):
        hidden = body(noise(6, 12, 8))
        cut = hidden.detach().requires_grad_()
        for chunk in cut.split(4, dim=1):
            loss = head(chunk).square().mean()
            loss.backward()
        hidden.backward(cut.grad)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), None, None


class OwnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@loop
def own_kernel():
    model = mlp(8, 8, 8)
    optimizer = adam(model)
    for _ in range(STEPS):
        yield (
            update(optimizer, OwnProduct.apply(model(noise(6, 8)), model[0].weight).square().mean()),
            6,
            None,
        )


def run(name):
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(DEVICE == "cuda", warn_only=True)
    SIZES.clear()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    losses = [loss.hex() for loss, _, _ in LOOPS[name]()]
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])]
    digest = hashlib.sha256(repr([losses, [state.tolist() for state in states]]).encode()).hexdigest()
    return {"digest": digest, "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def truth(name):
    """The FLOPs, samples and tokens of each step."""
    global plain
    plain, steps, before = True, [], 0
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        counter.mod_tracker.__exit__()  # Its hooks would keep the graph from being used twice.
        for _, samples, tokens in LOOPS[name]():
            steps.append((counter.get_total_flops() - before, samples, tokens))
            before += steps[-1][0]
    plain = False
    return steps


def bare(name):
    return {"result": run(name), "steps": truth(name), **SIZES}


if __name__ == "__main__":
    DEVICE = sys.argv[1]
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if sys.argv[2] == "--bare":
        print(json.dumps({name: bare(name) for name in sys.argv[3:]}))
    else:
        print(">>", json.dumps(run(sys.argv[2])))
