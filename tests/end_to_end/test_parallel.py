"""A user's job on several ranks or nodes: its own losses, and its own samples a second."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gputui.report.text.terminal import as_text
from gputui.report.views import ranks
from gputui.runs import store
from gputui.runs.run import Run
from support.commands import GPUTUI, gputui, strict_json, torchrun, verdict_of
from support.parallel import assert_figures_are_the_scripts_own
from support.versions import not_on_torch_2_6

pytestmark = pytest.mark.forks("gputui", "torch")

STEPS = "import gputui, sys\nfor step in range(1, 6): gputui.step(float(sys.argv[1]) / step)"


@pytest.mark.parametrize(
    "way",
    [
        "tensor_sum",
        not_on_torch_2_6("tensor_mean", reason="Gloo cannot average"),
        "loss_parallel",
        not_on_torch_2_6("pipeline", reason="a pipeline hangs on Gloo"),
        not_on_torch_2_6("fully_shard", reason="fully_shard needs a GPU"),
        "by_hand",
        "unknown",
    ],
)
def test_the_loss_and_the_throughput_are_the_scripts_own(way):
    assert_figures_are_the_scripts_own(2, "cpu", way)


def as_rank(rank, loss=1):
    variables = [f"RANK={rank}", "LOCAL_RANK=0", "WORLD_SIZE=2"]
    return ["--", "env", *variables, sys.executable, "-c", STEPS, str(loss)]


@pytest.mark.parametrize(("loss", "status"), [(2, "passed"), ("nan", "failed")])
def test_one_gputui_for_each_node_makes_one_run(loss, status):
    shared = [*GPUTUI, "run", "--json", "--nnodes=2", "--run-id=pair"]
    nodes = [
        subprocess.Popen([*shared, f"--node-rank={node}", *as_rank(node, value)], stdout=subprocess.PIPE)
        for node, value in ((1, loss), (0, 1))
    ]
    first, second = (strict_json(node.communicate(timeout=300)[0]) for node in nodes)
    assert (first["status"], second["status"], first["notices"]) == (status, status, [])
    assert sorted(Run(store.find("pair")).ranks) == [0, 1]


def test_a_node_that_never_joins_keeps_the_run_from_passing():
    verdict = verdict_of("run", "--nnodes=2", "--run-id=pair", *as_rank(0))
    assert (verdict["status"], "node 1 of 2 never joined" in verdict["headline"]) == ("unchecked", True)


def test_several_nodes_need_an_id():
    assert "--run-id" in gputui("run", "--nnodes=2", *as_rank(0)).stderr


def test_a_node_that_lacks_rank_0_shows_its_own_ranks():
    verdict = verdict_of("run", *as_rank(1, loss=2), code=0)
    assert (verdict["metrics"]["steps"], verdict["metrics"]["initial_loss"]) == (5, 2)
    assert "Only rank 1 of 2 trained here" in verdict["notices"][0]
    assert [line.split()[0] for line in as_text(ranks.rows(Run(store.find("last")), 80)).splitlines()] == [
        "rank",
        "1",
    ]


def test_a_crash_that_torchrun_recovers_from_is_a_notice():
    Path("train.py").write_text(
        "import gputui, os, time\n"
        "for step in range(1, 9): gputui.step(1 / step)\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n"
        "    time.sleep(600) if os.environ['RANK'] == '0' else {}['mine']\n"
    )
    verdict = verdict_of("run", *torchrun(2), "--max-restarts=1", "train.py", code=0)
    assert verdict["status"] == "passed"
    assert "went on after rank 1 had crashed: KeyError: 'mine'" in verdict["notices"][0]
    assert "restarted the job 1 time" in verdict["notices"][1]


DEEPSPEED = """
import torch
class DeepSpeedEngine:
    '''The calls that the real engine makes in fp16: its own scale, a skipped step, and an update a group.'''
    dp_world_size, mpu = 1, None
    def __init__(self, module):
        self.module, self.passes = module, 0
        self.optimizer = torch.optim.SGD(module.parameters(), 0.01)
    def gradient_accumulation_steps(self):
        return 2
    def backward(self, loss, retain_graph=False, scale_wrt_gas=True):
        (loss / 2 * 65536).backward()
        self.passes += 1
    def step(self):
        if self.passes % 2 == 0:
            self._take_model_step(None)
    def _take_model_step(self, options):
        self.optimizer.overflow = self.passes == 4
        for _ in range(0 if self.optimizer.overflow else 2):
            self.optimizer.step()
"""


def test_an_engine_like_deepspeeds_gives_the_unscaled_mean_and_marks_a_skipped_step():
    os.makedirs("deepspeed/runtime")
    Path("deepspeed/runtime/engine.py").write_text(DEEPSPEED)
    Path("train.py").write_text(
        "import torch\nfrom deepspeed.runtime.engine import DeepSpeedEngine\n"
        "engine = DeepSpeedEngine(torch.nn.Linear(2, 1))\n"
        "for part in range(100):\n"
        "    engine.backward(engine.module.weight.sum() * 0 + part)\n"
        "    engine.step()\n"
    )
    verdict = verdict_of("run", "--set=checks.learning=off", "--", sys.executable, "train.py", code=0)
    assert verdict["status"] == "passed"
    columns = Run(store.find("last")).lead.columns
    assert list(columns["loss"].y) == [2 * step + 0.5 for step in range(50)]
    assert list(columns["skipped"].x) == [2]
