"""Reading loaders bare and under the speed-ups for data, on a scripted clock."""

import itertools
import random
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

from gputui.speedups.applier import Applier, WatchedJob
from gputui.speedups.data import forks, passes


class Rows(Dataset):
    def __init__(self, size=200, make=lambda x, index: (x, index % 10)):
        self.x, self.make, self.scale = torch.arange(size * 6.0).view(size, 2, 3), make, 1

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        time.sleep(0.0002)
        return self.make(self.x[index] * self.scale, index)


def described(value):
    """With its types, in a form that can be compared."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.dtype, value.tolist()
    if isinstance(value, dict):
        return type(value), [(name, described(member)) for name, member in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [described(member) for member in value]
    return type(value), value


def history(make_loader, between=lambda loader, step: None, epochs=3, most=None):
    """The batches, and what the script draws after each."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    loader, seen = make_loader(), []
    for _ in range(epochs):
        for batch in itertools.islice(loader, most):
            seen.append((described(batch), random.random(), np.random.rand(), torch.rand(1).item()))
            between(loader, len(seen))
    return seen


@pytest.fixture
def job(monkeypatch):
    """`job.start` applies speed-ups. Each batch seems to take `wait_s`, and each step `busy_s`."""
    job = SimpleNamespace(wait_s=0.05, busy_s=0.01, notices=[], board=None)
    appliers, ticks = [], SimpleNamespace(now=0.0)

    def perf_counter():
        frame = sys._getframe(1)
        ticks.now += job.wait_s if "began" in frame.f_locals else job.busy_s
        return ticks.now

    def start(*wanted, is_auto=False):
        watched = WatchedJob(lambda topic, text: job.notices.append(text), lambda facts: None, lambda: 0)
        appliers.append(Applier(list(wanted), watched, is_auto=is_auto))
        appliers[-1].install()
        job.board = appliers[-1].board
        job.board.wanted &= set(wanted)
        job.board.paused.clear()
        return job.board

    has_ended = forks.Fork.has_ended
    monkeypatch.setattr(forks.Fork, "has_ended", lambda fork, patience_s=0: has_ended(fork, 100))
    monkeypatch.setattr(passes, "time", SimpleNamespace(perf_counter=perf_counter))
    job.start = start
    yield job
    for applier in appliers:
        applier.patches.undo()
