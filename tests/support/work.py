"""Running the loops of scripts/work.py bare and watched, and comparing the figures."""

import csv
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from gputui.runs.folder import RunFolder
from gputui.runs.run import Run
from support.commands import SCRIPTS, gputui, script, strict_json, verdict_of

TRANSFORMERS = ["gpt", "lengths", "checkpointed", "reentrant", "partly_frozen", "lora", "lora_reentrant"]
COMPILED = ["compiled", "compiled_frozen", "compiled_blocks"]
CONVOLUTIONAL = ["images", "frozen_stem", "backbone", "convolutional_gan"]
OVER_IDS = ["sequence_first", "unrolled", "bag_of_words", "recommender"]
MLPS = ["unfreezing", "by_hand", "checkpointed_segments", "gan", "q_learning", "episodes", "dropped_layers"]
SEVERAL_PASSES = ["same_batch_twice", "two_draws_of_dropout", "slices_of_a_batch", "chunked_loss"]
UNCOUNTABLE = dict.fromkeys(["two_lengths", "resized", "contrastive", "masked"], "does not follow the size")
UNCOUNTABLE |= {"adversarial": "only some of its graph's gradients", "own_kernel": "OwnProduct"}
"""The loops that have no FLOPs, each with words from the reason."""
LOOPS = [*TRANSFORMERS, *COMPILED, *CONVOLUTIONAL, *OVER_IDS, *MLPS, *SEVERAL_PASSES, *UNCOUNTABLE]
UNTIMED = {"partly_frozen": 3, "lora": 3, "lora_reentrant": 3, "unrolled": 5, "dropped_layers": 6}
UNTIMED |= {"unfreezing": 3, "q_learning": 4, "resized": 3, "contrastive": 3, "masked": 3}
"""The most steps that a loop may lose from its timing, where that is more than the warm-up."""
PROFILED = {
    "checkpointed": ({"products", "attention", "normalization", "elementwise"}, "blocks.1.mlp.0"),
    "images": ({"products", "convolutions", "normalization", "elementwise"}, "0.3"),
    "compiled_blocks": ({"products", "attention"}, None),
}
"""For a loop: kinds of work that it has, and a module with time in both passes."""


def run_bare(device, names):
    command = [sys.executable, SCRIPTS / "work.py", device, "--bare", *names]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=env).stdout)


def per_step(metrics, rate):
    return metrics[rate] and metrics[rate] * metrics["mean_step_ms"] / 1000


def assert_counted_right(device, name, bare):
    """Returns the metrics."""
    done = gputui("run", "--json", *script("work", device, name))
    verdict = strict_json(done.stdout)
    assert (verdict["status"], verdict["notices"]) == ("passed", []), done.stderr[-3000:]
    assert f">> {json.dumps(bare['result'])}" in done.stderr
    rows = csv.DictReader(gputui("export", verdict["path"], "--to", "csv").stdout.splitlines())
    timed = [
        step
        for step, row in zip(bare["steps"], rows, strict=True)
        if not (row["warmup"] or row.get("profiled"))
    ]
    assert len(timed) >= len(bare["steps"]) - UNTIMED.get(name, 2)
    flops, samples, tokens = (
        None if None in one else statistics.mean(one) for one in zip(*timed, strict=True)
    )
    metrics = verdict["metrics"]
    flops = None if name in UNCOUNTABLE else bare.get("flops_per_step", flops)
    assert metrics["flops_per_step"] == (flops and pytest.approx(flops, rel=0.01))
    assert per_step(metrics, "throughput") == pytest.approx(samples)
    assert per_step(metrics, "tokens_per_s") == pytest.approx(tokens)
    for key in ("parameters", "total_parameters"):
        assert metrics[key] == bare.get(key)
    return metrics


def assert_profile_is_grouped(device, name):
    """Returns the profile."""
    verdict = verdict_of("run", "--profile", "torch", *script("work", device, name), code=0)
    profile, (kinds, module) = Run(RunFolder(Path(verdict["path"]))).lead.profiles["torch"], PROFILED[name]
    assert set(profile.kinds_ms) - {"copies", "other", "normalization", "elementwise"} <= {
        *kinds,
        "optimizer",
    }
    assert all(profile.kinds_ms[kind] > 0 for kind in (*kinds, "optimizer"))
    timed = {one.name for one in profile.modules if one.forward_ms and one.backward_ms}
    assert module in timed if module else not profile.modules
    assert sum(one.ms for one in profile.modules) < sum(profile.kinds_ms.values())
    assert not any(row.name.startswith("module") for row in profile.operators)
    return profile
