"""`workers` is sized by the waiting, and keeps the batches and the random state of a bare run."""

import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from gputui.protocol import resources
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.data import loaders, survey, worker_pool
from support.loading import Rows, history

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WORKERS = SpeedUp.WORKERS


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 4)
    monkeypatch.setattr(resources, "spare_ram_bytes", lambda: 10**11)
    monkeypatch.setattr(survey, "_busy_s", time.perf_counter)
    monkeypatch.setattr(survey, "_tick_s", lambda: 1e-9)


@pytest.mark.parametrize("is_auto", [False, True])
@pytest.mark.parametrize("most", [None, 1, 24])
@pytest.mark.parametrize("own", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_later_epochs_and_the_scripts_draws_stay_as_they_are_bare(job, own, most, is_auto):
    def make():
        generator = torch.Generator().manual_seed(1) if most == 24 else None
        return DataLoader(Rows(), 8, shuffle=True, drop_last=True, generator=generator, **own)

    epochs = 20 if most == 1 else 3
    bare, board = history(make, epochs=epochs, most=most), job.start(WORKERS, is_auto=is_auto)
    assert history(make, epochs=epochs, most=most) == bare
    assert job.notices == [] and (board.in_use or (is_auto and most == 1))


@pytest.mark.parametrize(
    ("cores", "own", "core_share", "wait_s", "count"),
    [
        (16, 8, 1, 0.005, 14),
        (2, 0, 0.1, 0.038, 9),
        (2, 0, 1, 0.04, 2),
        (16, 0, 1, 0.008, 3),
        (16, 2, 1, 1e-4, 0),
    ],
)
def test_their_number_follows_the_waiting(job, monkeypatch, cores, own, core_share, wait_s, count):
    monkeypatch.setattr(resources, "cores", lambda: cores)
    monkeypatch.setattr(survey, "_busy_s", lambda: core_share * time.perf_counter())
    job.wait_s = wait_s
    board, loader = job.start(WORKERS, is_auto=True), DataLoader(Rows(), 2, num_workers=own)
    any(board.in_use for _ in loader)
    assert vars(loader)[loaders._SUPPLY].workers.count == count


def test_they_follow_a_dataset_that_changes_in_mid_pass(job):
    def change(loader, step):
        loader.dataset.scale += step == 7

    bare, board = history(lambda: DataLoader(Rows(), 8), change), job.start(WORKERS)
    assert (history(lambda: DataLoader(Rows(), 8), change), board.in_use) == (bare, {WORKERS})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x, i: get_worker_info() is None, "differs"),
        (lambda x, i: 1 / (i < 99 or get_worker_info() is None), "ZeroDivisionError"),
        (lambda x, i: os._exit(1) if i > 99 and get_worker_info() else i, "exited unexpectedly"),
    ],
)
def test_workers_that_disagree_raise_or_die_are_turned_off(job, make, words):
    bare, board = history(lambda: DataLoader(Rows(make=make), 8)), job.start(WORKERS)
    assert (history(lambda: DataLoader(Rows(make=make), 8)), board.wanted) == (bare, set())
    assert words in job.notices[0]


class Schedule:
    """Its batches show its state only after a while."""

    def __init__(self, state, advance):
        self.state, self.advance = state, advance

    def __call__(self, samples):
        return default_collate(samples), self.advance(self) > 9


def count_in(name):
    def advance(schedule):
        schedule.state[name] += 1
        return float(schedule.state[name])

    return advance


STATES = {
    "number": lambda: Schedule({"calls": 0.0}, count_in("calls")),
    "array": lambda: Schedule(np.zeros(999), count_in(1)),
    "list": lambda: Schedule([], lambda self: self.state.append(None) or len(self.state)),
    "count": lambda: Schedule(itertools.count(), lambda self: next(self.state)),
    "generator": lambda: Schedule((n for n in range(999)), lambda self: next(self.state)),
}


@pytest.mark.parametrize("own", [0, 1])
@pytest.mark.parametrize("name", STATES)
def test_a_collate_function_with_state_is_left_where_it_is(job, name, own):
    def make():
        return DataLoader(Rows(), 8, collate_fn=STATES[name](), num_workers=own)

    bare, board = history(make), job.start(WORKERS, SpeedUp.CACHE_DATA, is_auto=True)
    assert (history(make), board.in_use) == (bare, set())
    assert "keeps state" in board.reasons[WORKERS]


def test_they_are_taken_back_from_a_dataset_that_begins_to_keep_state(job):
    def change(loader, step):
        if step == 25:
            calls = itertools.count()
            loader.dataset.make = lambda x, i: next(calls)

    bare = history(lambda: DataLoader(Rows(), 8), change)
    job.start(WORKERS)
    assert history(lambda: DataLoader(Rows(), 8), change) == bare and "taken back" in job.notices[0]


def test_a_file_that_is_opened_late_and_the_latest_draw_are_no_state(job):
    class Lazy(Rows):
        file = None

        def __getitem__(self, index):
            self.file = self.file or open(__file__)  # noqa: SIM115
            self.angle = random.random()
            return self.angle

    board = job.start(WORKERS)
    next(iter(DataLoader(Lazy(), 8)))
    assert board.in_use == {WORKERS}


def test_a_batch_may_take_longer_than_one_wait(job, monkeypatch):
    monkeypatch.setattr(worker_pool, "_LOOK_FOR_DEATHS_S", 1e-4)
    bare, board = history(lambda: DataLoader(Rows(), 8)), job.start(WORKERS)
    assert (history(lambda: DataLoader(Rows(), 8)), board.in_use) == (bare, {WORKERS})


def test_each_draws_its_own_numbers_from_a_generator_of_the_datasets(job):
    generator = np.random.default_rng(0)
    job.start(WORKERS)
    assert len(torch.cat(list(DataLoader(Rows(make=lambda x, i: generator.random()), 8))).unique()) == 200


@pytest.mark.parametrize("most_pickled_bytes", [0, 10**6])
def test_a_script_may_keep_their_batches(job, monkeypatch, most_pickled_bytes):
    monkeypatch.setattr(worker_pool, "_MOST_PICKLED_BYTES", most_pickled_bytes)
    board = job.start(WORKERS)
    assert not any(part.is_shared() for batch in DataLoader(Rows(), 8) for part in batch) and board.in_use


@pytest.mark.parametrize(
    ("pixels", "dtype", "suits"),
    [(400, torch.float32, True), (784, torch.float32, False), (784, torch.uint8, False)],
)
def test_the_loop_never_copies_a_batch_with_all_of_torchs_threads(job, pixels, dtype, suits):
    job.start(WORKERS)
    loader = DataLoader(Rows(make=lambda x, index: torch.ones(pixels, dtype=dtype)), 64)
    next(iter(loader))
    assert worker_pool.suits_the_pipe(vars(loader)[loaders._SUPPLY].source.survey([0], patience_s=0)) == suits


def test_auto_does_not_read_ahead_of_a_sampler_that_draws_as_it_goes(job):
    class Batches:
        def __iter__(self):
            return (random.sample(range(200), 8) for _ in range(30))

    bare = history(lambda: DataLoader(Rows(), batch_sampler=Batches()))
    board = job.start(WORKERS, is_auto=True)
    assert (history(lambda: DataLoader(Rows(), batch_sampler=Batches())), board.in_use) == (bare, set())


@pytest.mark.parametrize(("is_auto", "is_named"), [(False, True), (True, False), (True, True)])
def test_a_stream_gets_them_only_by_name(job, is_auto, is_named):
    class Shares(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            return iter(range(worker.id, 40, worker.num_workers) if worker else range(40))

    board = job.start(WORKERS, is_auto=is_auto)
    board.named &= {WORKERS} if is_named else set()
    assert sorted(DataLoader(Shares(), None)) == list(range(40))
    assert bool(board.in_use) == is_named
