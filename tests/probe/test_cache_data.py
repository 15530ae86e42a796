"""cache_data gives the batches and leaves the random state of a bare run, or stands aside."""

import collections
import copy
import gc
import os
import random
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from gputui.protocol import resources
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.budgets import RecheckTimer, TimeBudget
from gputui.speedups.data import cache
from support.in_process import small_model
from support.loading import Rows, history

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

CACHE = SpeedUp.CACHE_DATA
Pair = collections.namedtuple("Pair", "x y")
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]


def padded(samples):
    for sample in samples:
        sample["ids"].append(random.randrange(9))
    return [sample["ids"] + [0] * (9 - len(sample["ids"])) for sample in samples]


def drawn_batches(size):
    class Batches:
        def __iter__(self):
            return (random.sample(range(size), 8) for _ in range(20))

    return Batches()


LOADERS = {
    "shuffled": lambda **more: DataLoader(Rows(), 16, shuffle=True, **more),
    "with_a_generator": lambda **more: DataLoader(
        Rows(), 16, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(3), **more
    ),
    "drawing_sampler": lambda **more: DataLoader(Rows(), batch_sampler=drawn_batches(200), **more),
    "dicts": lambda **more: DataLoader(
        Rows(make=lambda x, i: {"x": x.bfloat16(), "a": [x.numpy(), i / 2], "b": i > 9}), 7, **more
    ),
    "texts": lambda **more: DataLoader(Rows(make=lambda x, i: Pair(x.t(), str(i))), 16, **more),
    "mixed_numbers": lambda **more: DataLoader(Rows(make=lambda x, i: i if i < 150 else 0.5), 16, **more),
    "single_samples": lambda **more: DataLoader(Rows(20), None, shuffle=True, **more),
}


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "two", "persistent"])
@pytest.mark.parametrize("name", LOADERS)
def test_batches_and_generators_stay_as_they_are_bare(job, name, workers):
    bare = history(lambda: LOADERS[name](**workers))
    board = job.start(CACHE)
    assert history(lambda: LOADERS[name](**workers)) == bare
    assert (board.in_use, job.notices) == ({CACHE}, [])


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "two", "persistent"])
@pytest.mark.parametrize("seed", range(3))
def test_it_and_workers_can_be_switched_between_any_two_batches(job, workers, seed):
    choices, used = random.Random(seed), set()

    def switch(loader, step):
        used.update(board.in_use)
        if choices.random() < 0.15:
            board.paused = set(choices.sample([CACHE, SpeedUp.WORKERS], choices.randrange(3)))
        if step == 170:
            board.turn_off(CACHE, "it is time")

    def make():
        return DataLoader(Rows(), 4, shuffle=True, **workers)

    bare = history(make, epochs=4)
    board = job.start(CACHE, SpeedUp.WORKERS, is_auto=True)
    board.paused = set(board.wanted)
    assert history(make, switch, epochs=4) == bare
    assert CACHE in used and len(job.notices) == 1


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "two", "persistent"])
def test_auto_adds_no_workers_where_a_cache_does(job, workers):
    board = job.start(CACHE, SpeedUp.WORKERS, is_auto=True)
    history(lambda: LOADERS["shuffled"](**workers))
    assert board.in_use == {CACHE}


def test_a_collate_function_may_draw_and_change_its_samples(job):
    def make():
        return DataLoader(Rows(make=lambda x, i: {"ids": [i] * (i % 5)}), 8, collate_fn=padded)

    bare, board = history(make), job.start(CACHE)
    assert (history(make), board.in_use) == (bare, {CACHE})


def test_the_script_may_change_its_batches(job):
    job.start(CACHE)
    loader = DataLoader(Rows(), 16)
    sums = [sum(x.add_(1).sum().item() for x, _ in loader) for _ in range(3)]
    assert len(set(sums)) == 1 and job.board.in_use


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x, i: x + 0 * random.random(), "draws"),
        (lambda x, i: x + 0 * np.random.rand(), "draws"),
        (lambda x, i: x + 0 * OWN_GENERATOR.random(), "draws"),
        (lambda x, i: x + (torch.rand(1) if i == 190 else 0), "draws"),
        (lambda x, i: x + np.random.default_rng().random(), "read again"),
        (lambda x, i: time.time_ns(), "read again"),
    ],
)
def test_a_dataset_that_draws_is_left_alone(job, make, words):
    board = job.start(CACHE)
    history(lambda: DataLoader(Rows(make=make), 16))
    assert not board.in_use and words in board.reasons[CACHE]


def test_a_collate_function_that_draws_stays_in_the_scripts_workers(job):
    def make():
        return DataLoader(Rows(make=lambda x, i: {"ids": [i]}), 8, collate_fn=padded, num_workers=1)

    bare, board = history(make), job.start(CACHE)
    assert (history(make), board.in_use) == (bare, set())


def test_a_dataset_that_pads_whole_batches_is_found_out(job):
    class Padding(Rows):
        def __getitems__(self, keys):
            return [self[key][0] + len(keys) for key in keys]

    bare, board = history(lambda: DataLoader(Padding(), 16)), job.start(CACHE)
    assert (history(lambda: DataLoader(Padding(), 16)), board.wanted) == (bare, set())


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "two", "persistent"])
@pytest.mark.parametrize(
    "steps", [[2], [30], [25, 50], range(100)], ids=["early", "late", "epochs", "always"]
)
def test_a_change_to_the_dataset_is_seen_when_it_is_seen_bare(job, workers, steps):
    def change(loader, step):
        loader.dataset.scale += step in steps

    bare = history(lambda: DataLoader(Rows(), 8, **workers), change)
    job.start(CACHE, SpeedUp.WORKERS, is_auto=True)
    assert history(lambda: DataLoader(Rows(), 8, **workers), change) == bare


@pytest.mark.parametrize("kind", [list, np.array])
def test_one_label_that_changes_between_epochs_is_seen(job, kind):
    def make():
        dataset = Rows(make=lambda x, i: labels[i])
        labels = dataset.labels = kind([0] * 200)
        return DataLoader(dataset, 8)

    def relabel(loader, step):
        loader.dataset.labels[101] += step == 50

    bare, board = history(make, relabel), job.start(CACHE)
    assert (history(make, relabel), board.in_use, job.notices) == (bare, {CACHE}, [])


def test_a_recheck_sees_files_that_change(job, tmp_path, monkeypatch):
    monkeypatch.setattr(RecheckTimer, "is_due", True)
    path = str(tmp_path / "label")

    def read(x, index):
        return os.path.exists(path)

    board = job.start(CACHE)
    seen = history(lambda: DataLoader(Rows(make=read), 8), lambda _, step: step == 30 and os.mkdir(path))
    assert not board.wanted and all(seen[-1][0][2])
    assert "trained on old samples" in job.notices[0]


@pytest.mark.parametrize("workers", WORKERS, ids=["none", "two", "persistent"])
@pytest.mark.parametrize("is_opened", [True, False], ids=["opened", "unseen"])
def test_labels_that_are_written_anew_between_epochs_are_read_anew(
    job, tmp_path, monkeypatch, workers, is_opened
):
    monkeypatch.setattr(RecheckTimer, "is_due", False)
    monkeypatch.setattr(TimeBudget, "is_due", bool(workers) and not is_opened)
    path = str(tmp_path / "label")

    def read(x, index):
        if not is_opened:
            return os.path.getsize(path) * (index >= 100)
        with open(path) as file:
            return len(file.read()) * (index == 101)

    def epochs():
        loader, seen = DataLoader(Rows(make=read), 4, **workers), []
        for label in ("a", None, "bb", None):
            if label:
                (tmp_path / "label").write_text(label)
            seen.append(torch.cat(list(loader)).tolist())
        return seen

    bare, board = epochs(), job.start(CACHE, is_auto=True)
    assert (epochs(), board.in_use, job.notices) == (bare, {CACHE}, [])


def test_a_file_that_changes_in_mid_pass_is_reported(job, tmp_path, monkeypatch):
    monkeypatch.setattr(RecheckTimer, "is_due", False)
    path = tmp_path / "label"
    path.write_text("a")
    job.start(CACHE)
    loader = DataLoader(Rows(make=lambda x, i: path.read_text()), 4)
    history(lambda: loader, lambda _, step: step == 70 and path.write_text("bb"))
    assert "trained on old samples" in job.notices[0]


@pytest.mark.parametrize("from_step", [0, 30])
def test_a_dataset_that_calls_a_model_is_never_copied(job, from_step):
    def make():
        dataset = Rows(make=lambda x, i: dataset.teacher(x))
        dataset.teacher = abs if from_step else torch.nn.Linear(3, 1).requires_grad_(False)
        return DataLoader(dataset, 8)

    def average(loader, step):
        if step == from_step:
            loader.dataset.teacher = torch.nn.Linear(3, 1).requires_grad_(False)
        if step >= from_step:
            loader.dataset.teacher.weight.data.mul_(0.9)

    bare, board = history(make, average), job.start(CACHE, SpeedUp.WORKERS, is_auto=True)
    assert history(make, average) == bare
    assert "weights" in board.reasons[CACHE] and "weights" in board.reasons[SpeedUp.WORKERS]


def test_forks_leave_the_scripts_place_in_a_file(job, tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(200)))
    with open(tmp_path / "rows", "rb", buffering=0) as file:
        job.start(CACHE)
        loader = DataLoader(Rows(make=lambda x, i: (file.seek(i), file.read(1)[0])[1]), 8)
        assert torch.cat(list(loader)).tolist() == list(range(200)) and file.tell() < 60


def test_an_error_in_a_sample_is_the_scripts_own(job):
    job.start(CACHE)
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Rows(make=lambda x, i: 1 / (i - 150)), 8))


def test_it_stays_within_the_spare_ram(job, monkeypatch):
    monkeypatch.setattr(resources, "spare_ram_bytes", lambda: 4_000)
    board = job.start(CACHE)
    history(LOADERS["shuffled"])
    assert not board.in_use and "spare RAM" in board.reasons[CACHE]


def test_a_long_fill_waits_until_the_job_has_read_half(job, monkeypatch):
    monkeypatch.setattr(cache, "_QUICK_FILL_S", 0)
    board = job.start(CACHE)
    in_use = [bool(board.in_use) for _ in DataLoader(Rows(), 4)]
    assert 25 <= in_use.index(True) < 30


def test_a_job_that_does_not_wait_is_left_alone(job, monkeypatch):
    monkeypatch.delattr(os, "fork")
    job.wait_s = 0.0001
    board = job.start(CACHE, SpeedUp.WORKERS, is_auto=True)
    history(LOADERS["shuffled"], epochs=9)
    assert (board.in_use, job.notices) == (set(), [])


def test_a_cache_that_loses_time_is_turned_off(job):
    board = job.start(CACHE, is_auto=True)
    history(LOADERS["shuffled"], lambda *_: board.in_use and setattr(job, "wait_s", 1))
    assert "takes longer" in job.notices[0]


def test_an_evaluation_keeps_its_cache_though_each_has_a_new_loader(job, monkeypatch):
    board, dataset = job.start(CACHE, is_auto=True), Rows()
    with torch.no_grad():
        bare = history(lambda: DataLoader(dataset, 8, num_workers=1))
        monkeypatch.delattr(os, "fork")
        monkeypatch.setattr(RecheckTimer, "is_due", False)
        monkeypatch.setattr(TimeBudget, "is_due", False)
        assert history(lambda: DataLoader(dataset, 8, num_workers=1)) == bare
    assert board.in_use == {CACHE}


def test_a_loader_can_be_copied_and_its_model_freed(job):
    job.start(CACHE)
    loader = DataLoader(Rows(), 8, collate_fn=default_collate)
    list(loader)
    loader.dataset.model = small_model()
    list(loader)
    assert len(list(copy.deepcopy(loader))) == 25
    model = weakref.ref(loader.dataset.model)
    del loader
    gc.collect()
    assert model() is None


def test_the_probe_sees_every_batch_and_no_other(probe, job):
    job.start(CACHE, SpeedUp.WORKERS)
    model, loader = small_model(), DataLoader(Rows(make=lambda x, i: x.flatten()[:4] / 1e3), 8, num_workers=1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for x in (x for _ in range(2) for x in loader):
        model(x).square().mean().backward()
        optimizer.step()
    assert probe.finish().series("samples") == dict.fromkeys(range(1, 51), 8)
