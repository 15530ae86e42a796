"""Holding a run of scripts/parallel.py against what it says itself."""

import json
from pathlib import Path

import pytest

from support.commands import SCRIPTS, torchrun, verdict_of


def assert_figures_are_the_scripts_own(ranks, device, way):
    verdict = verdict_of("run", *torchrun(ranks), SCRIPTS / "parallel.py", device, way, code=0)
    own, metrics = (
        json.loads(Path(f"rank{ranks - 1 if way == 'pipeline' else 0}.json").read_text()),
        verdict["metrics"],
    )
    assert (verdict["status"], verdict["notices"], metrics["steps"]) == ("passed", [], 45)
    assert (metrics["initial_loss"], metrics["final_loss"]) == pytest.approx(
        (own["losses"][0], own["losses"][-1]), rel=1e-4
    )
    samples = metrics["throughput"] and metrics["throughput"] * metrics["mean_step_ms"] / 1000
    assert samples == pytest.approx(own["samples"])
