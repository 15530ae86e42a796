"""`workers`, on scripts that use their loaders in unusual ways."""

import pytest

from gputui.trials.tune.faults import fault_of
from support.commands import SCRIPTS
from support.tuning import sped_up, trial_of

pytestmark = pytest.mark.forks("gputui", "torch", "trials")

FILE = SCRIPTS / "loader_habits.py"


def trial(speedups, habit):
    return trial_of(speedups, habit, file=FILE, steps=30)


@pytest.mark.parametrize(("habit", "is_harmful"), [("replay_buffer", True), ("ordinary", False)])
def test_a_dataset_that_changes_while_it_is_read_is_seen_by_tune_and_in_a_run(habit, is_harmful):
    baseline, with_workers = trial("", habit), trial("workers", habit)
    fault = fault_of(with_workers, [baseline])
    found = fault and fault.reason
    notices = sped_up("workers", habit, file=FILE)[0]["notices"]
    assert "workers" not in baseline.choice.why_not
    assert (bool(found), len(notices)) == (is_harmful, int(is_harmful))
    assert all("changes its dataset while it reads it" in words for words in filter(None, [found, *notices]))


def test_a_workers_transforms_run_none_of_the_probes_code():
    _, lines = sped_up("workers", "module_as_a_transform", file=FILE)
    assert ["gputui" in line for line in lines if line.startswith("a transform")] == [False] * 20


def test_the_search_for_models_ends_in_a_script_with_no_optimizer():
    verdict, lines = sped_up("bf16", "updates_by_hand", file=FILE)
    assert verdict["environment"]["speedups"] == ["bf16"]
    assert ["speedups" in line for line in lines[:20]] == [True] * 10 + [False] * 10


@pytest.mark.parametrize("habit", ["ordinary", "early_iterator", "folds", "late_change", "cycle"])
def test_every_batch_comes_from_a_worker(habit):
    assert "from workers: True" in sped_up("workers", habit, file=FILE)[1]


@pytest.mark.parametrize(("spare_bytes", "are_added"), [(200, False), (100_000, True)])
def test_workers_need_room_in_shared_memory(importable, spare_bytes, are_added):
    importable(
        "sitecustomize",
        f"from gputui.protocol import resources\nresources.spare_shared_memory_bytes = lambda: {spare_bytes}",
    )
    verdict, lines = sped_up("workers", "short_epochs", file=FILE)
    assert f"from workers: {are_added}" in lines
    assert ["/dev/shm" in words for words in verdict["notices"]] == [True] * (not are_added)
