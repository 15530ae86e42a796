"""Ways to use a DataLoader that make workers harmful, or hard to add. The argument picks one."""

import collections
import dataclasses
import io
import itertools
import logging
import random
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

STEPS = 80
logger = logging.getLogger("rows")
rows = torch.randn(400, 4)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
from_workers = []


@dataclasses.dataclass
class Settings:
    delay_s: float = 0.003
    step: int = 0


settings = Settings()


class Rows(Dataset):
    def __init__(self, size=100_000):
        self.rows, self.size, self.noise, self.file = self.load(), size, 1, None

    def load(self):
        return collections.deque(rows, maxlen=len(rows))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        logger.debug("reading %d", index)
        self.file = self.file or io.StringIO()
        time.sleep(settings.delay_s)
        return random.choice(self.rows) + self.noise * torch.randn(4), get_worker_info() is not None


def train(batch):
    x, is_from_a_worker = batch
    from_workers.append(is_from_a_worker.all().item())
    logging.getLogger(f"step {len(from_workers)}").info("trained")
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def ordinary():
    """Much changes around its dataset, and none of it reaches the samples."""
    global rows
    dataset = Rows()
    loader, validation = DataLoader(dataset, batch_size=4), list(DataLoader(Rows(size=8)))
    for batch in itertools.islice(loader, STEPS):
        rows, settings.step = batch[0], settings.step + 1
        train(batch)
        if settings.step == 2:
            print("samples:", len(dataset[0]), len(validation))


def replay_buffer():
    dataset = Rows()
    for batch in itertools.islice(DataLoader(dataset, batch_size=4), STEPS):
        dataset.rows.append(torch.randn(4))
        train(batch)


def cycle():
    for batch in itertools.islice(itertools.cycle(DataLoader(Rows(), batch_size=4)), STEPS):
        train(batch)


def early_iterator():
    loader = DataLoader(Rows(), batch_size=4)
    batches = iter(loader)
    for _ in range(STEPS):
        train(next(batches))


def folds():
    for _ in range(2):
        loader = DataLoader(Rows(size=2 * STEPS), batch_size=4)
        for batch in loader:
            train(batch)


def short_epochs():
    loader = DataLoader(Rows(size=32), batch_size=4)
    for _ in range(3):
        for batch in loader:
            train(batch)


def late_change():
    dataset = Rows(size=16)
    loader = DataLoader(dataset, batch_size=4)
    for epoch in range(STEPS // 4):
        if epoch == 18:
            dataset.noise = 0
        for batch in loader:
            train(batch)


def collate_through_a_module(samples):
    """It also gives the Python modules whose code runs in a second call of a transform."""
    transform, callees = torch.nn.Identity(), set()
    transform(samples)
    sys.setprofile(lambda frame, *_: callees.add(frame.f_globals["__name__"]))
    transform(samples)
    sys.setprofile(None)
    return torch.utils.data.default_collate(samples), sorted(callees)


def module_as_a_transform():
    for batch, callees in DataLoader(Rows(size=STEPS), batch_size=4, collate_fn=collate_through_a_module):
        train(batch)
        print("a transform calls:", *callees)


def updates_by_hand():
    global optimizer
    optimizer = None
    for batch, callees in DataLoader(Rows(size=STEPS), batch_size=4, collate_fn=collate_through_a_module):
        model.zero_grad()
        model(batch[0]).square().mean().backward()
        model.weight.data -= 1e-3 * model.weight.grad
        print("a transform calls:", *callees)


globals()[sys.argv[1]]()
print("from workers:", all(from_workers))
