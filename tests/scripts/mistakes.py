"""mistakes.py DEVICE NAME...: short loops, each in a process of its own. "wrong" and "right" name groups.

A comment of the form `# blamed: KIND` marks the line that each wrong loop should be reported at.
"""

import copy
import multiprocessing
import sys

import torch
import torch._dynamo  # An optimizer imports it, and that should happen only once.
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, get_worker_info

DEVICE, STEPS = sys.argv[1], 30
GROUPS = {"wrong": [], "right": []}


def wrong(loop):
    GROUPS["wrong"].append(loop.__name__)
    return loop


def right(loop):
    GROUPS["right"].append(loop.__name__)
    return loop


class Net(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(16, outputs)
        self.to(DEVICE)

    def forward(self, x):
        return self.head(self.body(x))


def batches(count=STEPS):
    for _ in range(count):
        x = torch.randn(16, 8, device=DEVICE)
        yield x, x[:, :3].argmax(1)


def with_adam(outputs=3, **options):
    model = Net(outputs)
    return model, torch.optim.Adam(model.parameters(), 1e-2, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model, optimizer, data):
    for x, y in data:
        update(optimizer, F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)))


def evaluate(model):
    with torch.no_grad():
        return [model(x) for x, _ in batches(2)]


# Gradients that are not cleared


@wrong
def never_cleared():
    model, optimizer = with_adam(fused=True)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()  # blamed: grads_not_cleared
        optimizer.step()


@wrong
def accumulated_and_never_cleared():
    model, optimizer = with_adam()
    for index, (x, y) in enumerate(batches(), 1):
        F.cross_entropy(model(x), y).backward()  # blamed: grads_not_cleared
        if index % 3 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


@wrong
def one_of_two_optimizers_not_cleared():
    model = Net()
    first, second = (torch.optim.SGD(part.parameters(), 0.01) for part in (model.body, model.head))
    for x, y in batches():
        first.zero_grad()
        F.cross_entropy(model(x), y).backward()  # blamed: grads_not_cleared
        first.step()
        second.step()


@right
def accumulation():
    model, optimizer = with_adam()
    for index, (x, y) in enumerate(batches(60), 1):
        (F.cross_entropy(model(x), y) / 12).backward()
        if index % 12 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@right
def cleared_by_hand():
    model, optimizer = with_adam()
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for weight in model.parameters():
            weight.grad.data.zero_()


@right
def gan():
    maker, maker_optimizer = with_adam(8)
    critic, critic_optimizer = with_adam(1)
    for real, _ in batches():
        fake, ones = maker(torch.randn_like(real)), torch.ones(16, 1, device=DEVICE)
        critic.zero_grad()
        F.binary_cross_entropy(critic(real).sigmoid(), ones).backward()
        F.binary_cross_entropy(critic(fake.detach()).sigmoid(), 0 * ones).backward()
        critic_optimizer.step()
        update(maker_optimizer, F.binary_cross_entropy(critic(fake).sigmoid(), ones))


@right
def gan_with_five_turns_for_the_critic():
    maker, maker_optimizer = with_adam(8)
    critic, critic_optimizer = with_adam(1)
    for index, (real, _) in enumerate(batches(), 1):
        update(critic_optimizer, critic(maker(torch.randn_like(real))).mean() - critic(real).mean())
        if index % 5 == 0:
            update(maker_optimizer, -critic(maker(torch.randn_like(real))).mean())


@right
def line_search():
    model = Net().eval()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
    for x, y in batches(6):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)


# Weights that no optimizer holds


@wrong
def head_replaced_after_the_optimizer():
    model, optimizer = with_adam()
    model.head = nn.Linear(16, 3, device=DEVICE)
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()  # blamed: not_in_optimizer
        optimizer.step()


@wrong
def layers_in_a_plain_list():
    model, optimizer = with_adam()
    model.extra = [nn.Linear(3, 3, device=DEVICE)]
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model.extra[0](model(x)), y).backward()  # blamed: not_in_optimizer
        optimizer.step()


@right
def low_rank_adapter():
    model = Net().requires_grad_(False)
    down, up = nn.Linear(8, 2, device=DEVICE), nn.Linear(2, 3, device=DEVICE)
    nn.init.zeros_(up.weight)
    optimizer = torch.optim.AdamW([*model.parameters(), *down.parameters(), *up.parameters()], 1e-2)
    train(lambda x: model(x) + up(down(x)), optimizer, batches())


@right
def teacher_and_average():
    (model, optimizer), teacher = with_adam(), Net().eval()
    average = copy.deepcopy(model).eval()
    for x, _ in batches():
        # The teacher gets gradients that nothing uses, which only costs time.
        update(optimizer, F.kl_div(model(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean"))
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 0.1)
        evaluate(average)


@right
def one_weight_updated_by_hand():
    (model, optimizer), warmth = with_adam(), nn.Parameter(torch.ones((), device=DEVICE))
    for x, y in batches():
        update(optimizer, F.cross_entropy(model(x) / warmth, y))
        warmth.data -= 0.01 * warmth.grad
        warmth.grad = None


@right
def warm_up_from_zero():
    model, optimizer = with_adam()
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(step - 5, 0) / 1000)
    for batch in batches():
        train(model, optimizer, [batch])
        schedule.step()


# The loss


@wrong
def softmax_before_cross_entropy():
    model, optimizer = with_adam()
    for x, y in batches():
        chances = model(x).softmax(1)  # blamed: softmax_before_loss
        update(optimizer, nn.CrossEntropyLoss()(chances.view(-1, 3), y))


@wrong
def sigmoid_before_logits():
    model, optimizer = with_adam(1)
    for x, y in batches():
        chances = torch.sigmoid(model(x))  # blamed: sigmoid_before_loss
        update(optimizer, F.binary_cross_entropy_with_logits(chances.squeeze(1), (y == 0).float()))


@wrong
def column_against_row():
    model, optimizer = with_adam(1)
    for x, _ in batches():
        update(optimizer, nn.MSELoss()(model(x), x.sum(1)))  # blamed: loss_broadcast


@wrong
def column_against_row_by_hand():
    model, optimizer = with_adam(1)
    for x, _ in batches():
        errors = model(x) - x.sum(1)  # blamed: loss_broadcast
        update(optimizer, (errors**2).mean())


@right
def other_uses_of_softmax():
    model, optimizer = with_adam()
    for x, y in batches():
        logits = model(x)
        attended = (logits @ logits.T).softmax(1) @ logits
        twice = F.cross_entropy(logits.log_softmax(1), y)
        update(optimizer, twice + F.cross_entropy(attended, y) + F.nll_loss(logits.softmax(1).log(), y))


@right
def broadcasts_on_purpose():
    model, optimizer = with_adam()
    for x, _ in batches():
        out = model(x)
        pairs = ((out[:, None] - out[None]) ** 2).mean()
        update(optimizer, pairs + F.mse_loss(out[:, :1].expand(16, 8), x) + ((out - x[0, :3]) ** 2).mean())


# Modes


@wrong
def left_in_eval_mode():
    model, optimizer = with_adam()
    for _ in range(3):
        train(model, optimizer, batches())
        model.eval()  # blamed: eval_mode
        evaluate(model)


@right
def switched_back():
    model, optimizer = with_adam()
    for _ in range(3):
        train(model.train(), optimizer, batches())
        evaluate(model.eval())


@right
def frozen_batch_norm():
    model, optimizer = with_adam()
    for _ in range(3):
        model.train()
        model.body.eval()
        train(model, optimizer, batches(10))
        evaluate(model.eval())


@right
def trained_in_eval_mode_from_the_start():
    model, optimizer = with_adam()
    train(model.eval(), optimizer, batches())


# Clipping under a scaler


def scaled_passes(scaler):
    model, optimizer = with_adam()
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        yield model, optimizer
        scaler.step(optimizer)
        scaler.update()


@wrong
def clipped_while_scaled():
    for model, _ in scaled_passes(torch.amp.GradScaler(DEVICE)):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # blamed: clip_before_unscale


@right
def unscaled_and_then_clipped():
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**24)  # Its first steps overflow.
    for model, optimizer in scaled_passes(scaler):
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@right
def clipped_with_the_scaler_off():
    for model, _ in scaled_passes(torch.amp.GradScaler(DEVICE, enabled=False)):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)


# Data


def sampled():
    x = torch.randn(128, 8)
    rows = TensorDataset(x, x[:, :3].argmax(1))
    return DataLoader(rows, 16, sampler=DistributedSampler(rows, num_replicas=1, rank=0))


class Stream(IterableDataset):
    def __init__(self, *, is_split):
        self.is_split = is_split

    def __iter__(self):
        generator = torch.Generator().manual_seed(get_worker_info().id if self.is_split else 0)
        return ((row, row[:3].argmax()) for row in torch.randn(160, 8, generator=generator))


@wrong
def no_set_epoch():
    (model, optimizer), loader = with_adam(), sampled()
    for _ in range(3):
        for batch in loader:  # blamed: same_shuffle
            train(model, optimizer, [batch])


@wrong
def workers_give_the_same():
    model, optimizer = with_adam()
    for batch in DataLoader(Stream(is_split=False), 16, num_workers=2):  # blamed: workers_repeat
        train(model, optimizer, [batch])


@right
def set_epoch():
    (model, optimizer), loader, validation = with_adam(), sampled(), sampled()
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        train(model, optimizer, loader)
        for x, _ in validation:
            model(x.to(DEVICE))


@right
def workers_split_the_stream():
    train(*with_adam(), DataLoader(Stream(is_split=True), 16, num_workers=2))


def run(name):
    torch.manual_seed(0)
    globals()[name]()


for word in sys.argv[2:]:
    for name in GROUPS.get(word, [word]):
        process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
        process.start()
        process.join()
        assert process.exitcode == 0, name
