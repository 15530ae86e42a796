"""What the scripts of scripts/same_model.py must give under a speed-up, on any device."""

import pytest

from support.commands import SCRIPTS
from support.tuning import said, sped_up

CASES = {
    "with_a_slice_as_a_weight": ("fused_optimizer", "not applied: a weight lies in memory otherwise"),
    "with_gradients_of_its_own": ("fused_optimizer", "turned off at step 22: a weight lies in memory"),
    "calling_itself": ("bf16", None),
    "changing_its_dataset": ("workers", None),
    "counting_steps_in_its_settings": ("workers", None),
    "scheduling_its_transform": ("workers", "taken back: the script changes its dataset"),
    "changing_it_all_the_time": ("workers", "taken back: the script changes its dataset"),
    "counting_its_reads": ("workers", "not applied: its dataset or collate_fn keeps state"),
    "spawning": ("workers", "not applied: its workers would start by forkserver"),
}
"""For each script, the speed-up, and the words of its notice if it gets one."""


def assert_it_trains_the_same_model(name, device):
    speedup, notice = CASES[name]
    (_, bare), (verdict, lines) = (
        sped_up(one, name, device, file=SCRIPTS / "same_model.py") for one in (None, speedup)
    )
    assert [line for line in lines if line.startswith("same:")] == [
        line for line in bare if line.startswith("same:")
    ]
    assert (verdict["status"], [notice in words for words in verdict["notices"]]) == (
        "passed",
        [True] * bool(notice),
    )
    assert speedup != "workers" or f"from a worker: {notice is None}" in lines


def assert_a_stack_trains_as_it_does_bare(speedups, device):
    (_, bare), (verdict, lines) = (sped_up(names, "stacked", device) for names in (None, speedups))
    assert (verdict["environment"]["speedups"], verdict["notices"]) == (speedups.split(","), [])
    assert float(said(lines, "weights:")) == pytest.approx(float(said(bare, "weights:")), abs=1e-3)
