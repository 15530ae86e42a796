"""Tokens, FLOPs and MFU of scripts, and the groups of a profile, on a card."""

from pathlib import Path

import pytest

from gputui.hardware import specs
from gputui.runs.folder import RunFolder
from gputui.runs.run import Run
from support import work
from support.commands import script, verdict_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", [*work.LOOPS, "inductor", "graphed"])
def test_a_loop_is_counted_right_and_runs_as_it_does_bare(name):
    work.assert_counted_right("cuda", name, work.run_bare("cuda", [name])[name])


def test_mfu_is_the_counted_work_against_the_rated_speed():
    verdict = verdict_of("run", *script("work", "cuda", "gpt"), code=0)
    metrics, device = verdict["metrics"], Run(RunFolder(Path(verdict["path"]))).lead.device
    rating = specs.rating(device.name)
    tflops = metrics["flops_per_step"] / metrics["mean_step_ms"] / 1e9
    assert metrics["mfu_pct"] == (rating and pytest.approx(100 * tflops / rating.tflops))


@pytest.mark.parametrize("name", list(work.PROFILED))
def test_a_profile_is_grouped_by_kind_and_by_module(name):
    profile = work.assert_profile_is_grouped("cuda", name)
    kernels_ms = sum(row.self_device_ms for row in profile.operators if row.kernel)
    assert sum(profile.kinds_ms.values()) == pytest.approx(kernels_ms, rel=0.01)
