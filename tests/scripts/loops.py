"""Training loops as people write them.

loops.py RESULTS DEVICE LOOP...   runs each in a process of its own, and writes what it saw to RESULTS
"""

import hashlib
import json
import multiprocessing
import sys
import tempfile
import time

import torch
import torch._dynamo
import torch.nn.functional as F
from pacing import script_the_clock
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gputui

STEPS = 12
results_path, device, *names = sys.argv[1:]
notes = {}


def batches(count=STEPS):
    return [torch.randn(8, 4, device=device) for _ in range(count)]


def error(model, x):
    return F.mse_loss(model(x), x.sum(1, keepdim=True))


def plain(model, optimizer, loss_of=error, update=None):
    for x in batches():
        optimizer.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        (update or optimizer.step)()
        yield loss.item()
        loss.detach().mul_(100)


def accumulating(model, optimizer):
    for _ in range(STEPS):
        losses = [error(model, x) / 3 for x in batches(3)]
        for loss in losses:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield sum(loss.item() for loss in losses)


def in_groups(model, optimizer, sizes, divisor_for):
    """It gives the mean loss of each group."""
    for size in sizes:
        losses = [error(model, x) for x in batches(size)]
        for loss in losses:
            (loss / divisor_for(size)).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield sum(loss.item() for loss in losses) / size


def with_odd_groups(model, optimizer):
    """The first is short, and the last ones come when the probe has long been on its shortcut."""
    return in_groups(model, optimizer, [1, 4, 4, 2, *[4] * 70, 1, 4, 5, 4, 3], lambda size: 4)


def dividing_by_what_is_left(model, optimizer):
    return in_groups(model, optimizer, [4, 4, 2, *[4] * 70, 1, 4, 3], lambda size: size)


def summing_a_short_group(model, optimizer):
    loader, losses = DataLoader(torch.randn(72, 4), 8), []
    for _ in range(3):
        for number, x in enumerate(loader, 1):
            losses.append(error(model, 0.1 * x.to(device)))
            losses[-1].backward()
            if number % 4 == 0 or number == len(loader):
                optimizer.step()
                optimizer.zero_grad()
                yield 4 * sum(loss.item() for loss in losses) / len(losses)
                losses = []


def caching_gradients(model, optimizer, second_pass="dot"):
    for x in batches(50):
        with torch.no_grad():
            embeddings = model(x)
        loss = F.mse_loss(embeddings.requires_grad_(), x.sum(1, keepdim=True))
        loss.backward()

        def run_the_model_again(_=None, x=x, cache=embeddings.grad):
            for chunk, gradient in zip(x.split(4), cache.split(4), strict=True):
                with torch.enable_grad():
                    torch.dot(model(chunk).flatten(), gradient.flatten()).backward()

        if second_pass == "dot":
            run_the_model_again()
        else:
            loss = loss.detach().requires_grad_()
            loss.register_hook(run_the_model_again)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def caching_gradients_behind_a_hook(model, optimizer):
    return caching_gradients(model, optimizer, "hook")


def scaled(model, optimizer):
    scaler = torch.amp.GradScaler(device)
    for step, x in enumerate(batches()):
        with torch.autocast(device, torch.float16 if device == "cuda" else torch.bfloat16):
            loss = error(model, x)
        (scaler.scale(loss) if step % 2 else scaler.scale(loss * 2) / 2).backward()
        if step == 4:
            model[0].weight.grad.fill_(float("inf"))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield loss.item()


def two_optimizers(model, optimizer):
    other = torch.optim.SGD(model[2].parameters(), lr=0.01)
    yield from plain(model, optimizer, update=lambda: (optimizer.step(), other.step()))


def gan(model, optimizer):
    maker = nn.Linear(4, 4).to(device)
    maker_optimizer = torch.optim.Adam(maker.parameters())
    notes.update(loss_1=[], loss_2=[])
    for real in batches():
        fake = maker(torch.randn_like(real))
        optimizer.zero_grad()
        critic_losses = F.softplus(-model(real)).mean(), F.softplus(model(fake.detach())).mean()
        for loss in critic_losses:
            loss.backward()
        optimizer.step()
        maker_optimizer.zero_grad()
        maker_loss = F.softplus(-model(fake)).mean()
        maker_loss.backward()
        maker_optimizer.step()
        notes["loss_1"].append(sum(loss.item() for loss in critic_losses))
        notes["loss_2"].append(maker_loss.item())
        yield notes["loss_1"][-1] + notes["loss_2"][-1]


def scaled_twice(model, optimizer):
    scaler = torch.amp.GradScaler(device)
    for x in batches():
        losses = [error(model, x), error(model, 2 * x)]
        for scaled_loss in [scaler.scale(loss) for loss in losses]:
            scaled_loss.backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield sum(losses).item()


def sharded_scaler(model, optimizer):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    backend = "gloo" if device == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    scaler = ShardedGradScaler(device)
    for x in batches(50):
        optimizer.zero_grad()
        loss = error(model, x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss.item()
    torch.distributed.destroy_process_group()


def train_on(model, optimizer, *parts):
    optimizer.zero_grad()
    loss = error(model, torch.cat(parts).to(device))
    loss.backward()
    optimizer.step()
    notes.setdefault("samples", []).append(sum(map(len, parts)))
    return loss.item()


def two_loaders(model, optimizer):
    labelled, unlabelled, held_out = (DataLoader(torch.randn(20 * size, 4), size) for size in (2, 7, 3))
    for _ in range(3):
        for step, parts in enumerate(zip(labelled, unlabelled, strict=False)):
            yield train_on(model, optimizer, *parts)
            if step == 9:
                for x in held_out:
                    with torch.no_grad():
                        model(x.to(device))


def two_batches_a_step(model, optimizer):
    loader = iter(DataLoader(torch.randn(400, 4), 4))
    yield train_on(model, optimizer, next(loader))
    for _ in range(45):
        yield train_on(model, optimizer, next(loader), next(loader))


def functional(model, optimizer):
    weights = dict(model.named_parameters())

    def loss_of(values, x):
        return error(lambda x: torch.func.functional_call(model, values, x), x)

    for x in batches():
        gradients, loss = torch.func.grad_and_value(loss_of)({k: w.detach() for k, w in weights.items()}, x)
        for name, weight in weights.items():
            weight.grad = gradients[name]
        optimizer.step()
        yield loss.item()


def chunked(model, optimizer):
    """The head's loss is backpropagated in chunks, and the body's pass starts from its activations."""
    for x in batches():
        optimizer.zero_grad()
        hidden = model[:2](x)
        cut = hidden.detach().requires_grad_()
        losses = [model[2](part).square().mean() for part in cut.chunk(2)]
        for loss in losses:
            loss.backward()
        hidden.backward(cut.grad)
        optimizer.step()
        yield sum(losses).item()


def signed(model, optimizer):
    """The first WGAN's way to subtract one loss from another."""
    one = torch.tensor(1.0, device=device)
    for x in batches(50):
        optimizer.zero_grad()
        real, fake = model(x).mean(), model(-x).mean()
        real.backward(-one)
        fake.backward(one)
        optimizer.step()
        yield (fake - real).item()


def with_saliency(model, optimizer):
    for _ in range(3):
        yield from plain(model, optimizer)
        for x in batches(20):
            model.zero_grad()
            error(model, x).backward()


def attacked(model, optimizer):
    """Adversarial training. The attack's gradients reach the weights too, and are cleared."""
    for x in batches(60):
        shift = torch.zeros_like(x, requires_grad=True)
        for _ in range(3):
            model.zero_grad()
            error(model, x + shift).backward()
            shift.data += 0.1 * shift.grad.sign()
        optimizer.zero_grad()
        loss = error(model, x + shift.detach())
        loss.backward()
        optimizer.step()
        yield loss.item()


def sharpness_aware(model, optimizer):
    def move(shifts, sign):
        for weight, shift in zip(model.parameters(), shifts, strict=True):
            weight.detach().add_(shift, alpha=sign)

    for x in batches(60):
        error(model, x).backward()
        shifts = [0.05 * weight.grad for weight in model.parameters()]
        move(shifts, 1)
        optimizer.zero_grad()
        loss = error(model, x)
        loss.backward()
        move(shifts, -1)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def skipping_batches(model, optimizer):
    for number, x in enumerate(batches(400)):
        optimizer.zero_grad()
        loss = error(model, x)
        loss.backward()
        if number % 150 != 70:
            optimizer.step()
            yield loss.item()


def adding_gradients_by_hand(model, optimizer):
    for _ in range(40):
        losses, gradients = [error(model, x) / 3 for x in batches(3)], []
        for loss in losses:
            optimizer.zero_grad()
            loss.backward()
            gradients.append([weight.grad.clone() for weight in model.parameters()])
        for weight, parts in zip(model.parameters(), zip(*gradients, strict=True), strict=True):
            weight.grad = sum(parts)
        optimizer.step()
        yield sum(losses).item()


def peeking(model, optimizer):
    train, held_out = DataLoader(torch.randn(200, 4), 4), DataLoader(torch.randn(64, 4), 64)
    for step, x in enumerate(train):
        yield train_on(model, optimizer, x)
        if step % 2:
            next(iter(held_out))


def compiled_after_warming_up(model, optimizer):
    yield from plain(model, optimizer)
    yield from plain(model, optimizer, update=torch.compile(optimizer.step, backend="eager"))


def by_hand_beside_an_optimizer(model, optimizer):
    notes["optimizer"] = str(optimizer)
    steps = list(by_hand(model, None))
    model.zero_grad()
    yield from steps


def long_by_hand_beside_an_optimizer(model, optimizer):
    for _ in range(6):
        yield from by_hand_beside_an_optimizer(model, optimizer)


def by_hand(model, optimizer):
    del optimizer
    for x in batches():
        model.zero_grad()
        loss = error(model, x)
        loss.backward()
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad
        yield loss.item()


def closure(model, optimizer):
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    for x in batches():

        def evaluate(x=x):
            optimizer.zero_grad()
            loss = error(model, x)
            loss.backward()
            return loss

        yield optimizer.step(evaluate).item()


def checkpointed(model, optimizer):
    yield from plain(
        model, optimizer, lambda m, x: checkpoint(error, m, x.requires_grad_(), use_reentrant=True)
    )


def loader_and_evaluation(model, optimizer):
    train, held_out = (
        DataLoader(TensorDataset(torch.randn(n, 4)), size, num_workers=1) for n, size in ((22, 4), (9, 3))
    )
    notes["samples"] = []
    if device == "cpu":
        script_the_clock()
    for _ in range(2):
        for (x,) in train:
            optimizer.zero_grad()
            loss = error(model, x.to(device))
            time.sleep(0.005)
            loss.backward()
            optimizer.step()
            notes["samples"].append(len(x))
            yield loss.item()
        with torch.no_grad():
            for (x,) in held_out:
                error(model, x.to(device))
        time.sleep(0.3)


def compiled(model, optimizer):
    backend = "inductor" if device == "cuda" else "aot_eager"

    # Left to itself inductor times several kernels and takes the fastest, so two bare runs could differ too.
    options = {"deterministic": True, "triton.autotune_pointwise": False} if device == "cuda" else None

    @torch.compile(backend=backend, options=options)
    def step(x):
        loss = error(model, x)
        gputui.log(inside=loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for x in batches(60):
        yield step(x).item()
    counters = torch._dynamo.utils.counters
    notes["compiled"] = [
        sum(counters["graph_break"].values()),
        counters["stats"]["unique_graphs"],
    ]


def compiled_up_to_the_update(model, optimizer):
    @torch.compile(backend="eager")
    def step(x):
        optimizer.zero_grad()
        loss = error(model, x)
        loss.backward()
        return loss.detach()

    for x in batches(80):
        loss = step(x)
        optimizer.step()
        yield loss.item()
    counters = torch._dynamo.utils.counters
    notes["compiled"] = [sum(counters["graph_break"].values()), counters["frames"]["total"]]


def compiled_with_its_loss(model, optimizer):
    options = {"deterministic": True, "triton.autotune_pointwise": False, "triton.cudagraphs": True}
    loss_of = torch.compile(error, options=options)
    for x in batches(80):
        optimizer.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        optimizer.step()
        yield loss.item()


def captured(model, optimizer):
    static, graph, side = batches(1)[0], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield from plain(model, optimizer)
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = error(model, static)
        loss.backward()
        optimizer.step()
    losses = []
    for x in batches(500):
        static.copy_(x)
        graph.replay()
        losses.append(loss.detach().clone())
    yield from torch.stack(losses).tolist()


def graphed_module(model, optimizer):
    graphed = torch.cuda.make_graphed_callables(model, (batches(1)[0],))
    yield from plain(graphed, optimizer)


def updating_in_backward(model, optimizer):
    for weight in model.parameters():
        own = torch.optim.SGD([weight], lr=0.05)
        weight.register_post_accumulate_grad_hook(lambda _, own=own: (own.step(), own.zero_grad())[0])
    yield from plain(model, optimizer, update=lambda: None)


def logging(model, optimizer):
    """Long enough for the losses to go round the probe's buffer."""
    losses = []
    for step, x in enumerate(batches(1200)):
        optimizer.zero_grad()
        loss = error(model, x)
        loss.backward()
        optimizer.step()
        gputui.log(mine=loss, number=step)
        losses.append(loss.detach().clone())
        loss.data.zero_()
    notes["mine"] = torch.stack(losses).tolist()
    yield from notes["mine"]


def using_the_first_gradient(model, optimizer):
    """A hook changes the 1 that a pass starts from, and a second-order pass saves it for later."""
    kept = []
    for step, x in enumerate(batches(600)):
        optimizer.zero_grad()
        loss = error(model, x)
        if step % 100 == 50:
            point = x.sum().requires_grad_()
            kept.append((torch.autograd.grad(point.exp(), point, create_graph=True)[0], point))
        else:
            loss.register_hook(lambda gradient: gradient.mul_(0.5))
        loss.backward()
        optimizer.step()
        yield loss.item()
    notes["later"] = [torch.autograd.grad(slope, point)[0].item() for slope, point in kept]


def never_waits(model, optimizer):
    losses, data = [], batches(300)
    torch.cuda.set_sync_debug_mode("error")
    for x in data:
        optimizer.zero_grad()
        losses.append(error(model, x))
        losses[-1].backward()
        optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    yield from torch.stack(losses).tolist()


def accelerated(model, optimizer):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(torch.randn(STEPS * 8, 4), 4))
    total, notes["samples"] = 0, [8] * STEPS
    for x in loader:
        with accelerator.accumulate(model):
            loss = error(model, x)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() / 2
            if accelerator.sync_gradients:
                yield total
                total = 0


def trainer(model, optimizer):
    from transformers import Trainer, TrainingArguments

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return {"loss": error(self.model, x)}

    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "use_cpu": device == "cpu"}
    arguments = TrainingArguments(
        tempfile.mkdtemp(), max_steps=STEPS, logging_steps=1, save_strategy="no", **options
    )
    runner = Trainer(Wrapper(), arguments, train_dataset=[{"x": x} for x in torch.randn(200, 4)])
    runner.train()
    notes["samples"] = [8] * STEPS
    yield from (row["loss"] for row in runner.state.log_history if "loss" in row)


def lightning(model, optimizer):
    import lightning

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, x):
            losses.append(error(self.model, x))
            return losses[-1]

        def configure_optimizers(self):
            return optimizer

    options = {"logger": False, "enable_checkpointing": False, "accumulate_grad_batches": 2}
    lightning.Trainer(accelerator=device, max_steps=STEPS, **options).fit(
        Module(), DataLoader(torch.randn(200, 4), 4)
    )
    yield from ((a.item() + b.item()) / 2 for a, b in zip(losses[::2], losses[1::2], strict=True))


def run(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    losses = list(globals()[name](model, torch.optim.SGD(model.parameters(), lr=0.05)))
    weights = torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()] + [torch.rand(1)])
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    with open(results_path, "a") as results:
        print(json.dumps({"name": name, "loss": losses, "digest": digest, **notes}), file=results)


for name in names:
    process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode)
