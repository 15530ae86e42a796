"""Real ranks under torchrun, on the CPU."""

import re
import socket
import subprocess

import psutil
import pytest

from gputui.runs import store
from gputui.runs.run import Run
from gputui.tui.app import GpuTui
from support.commands import GPUTUI, ROOT, gputui, sets, statuses, strict_json, verdict_of
from support.screens import sees

pytestmark = pytest.mark.forks("gputui", "torch")

DDP = ["--preset", "ddp-mlp", "--device", "cpu"]


def leftovers(verdict):
    return [
        p
        for p in psutil.process_iter(["cmdline"])
        if f"{verdict['path']}/meta.json" in (p.info["cmdline"] or [])
    ]


async def test_two_nodes_record_into_one_run_that_shows_all_ranks_and_the_slowest(plant):
    plant("time.sleep(0.08); calls = 0", rank=1)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = [*DDP, "--json", "--nproc=1", "--nnodes=2", "--run-id=pair", f"--rdzv-endpoint={endpoint}"]
    nodes = [subprocess.Popen([*GPUTUI, *shared, f"--node-rank={n}"], stdout=subprocess.PIPE) for n in (1, 0)]
    first, second = (strict_json(node.communicate(timeout=300)[0]) for node in nodes)
    assert first == second
    assert (first["status"], statuses(first)["replicas"], first["environment"]["world_size"]) == (
        "passed",
        "pass",
        2,
    )
    assert first["metrics"]["parameters"] == 837_632
    assert first["metrics"]["final_loss"] < 683
    run = Run(store.find("pair"))
    assert len(run.folder.events_paths()) == 2
    assert run.ranks[0].series["loss"].first != run.ranks[1].series["loss"].first
    assert "already joined" in gputui(*shared).stderr

    async with GpuTui(run.folder).run_test(size=(80, 24)) as pilot:
        await pilot.press("v")
        assert re.search(r"│ 1 .* 100 .*◂ slowest", await sees(pilot, "rank 1 is the slowest"))


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        ("raise KeyError('mine')", "exception", "ended rank 1 at step 9: KeyError: 'mine'"),
        (
            "wait_until_recorded(8, rank=1); os.kill(os.getpid(), signal.SIGKILL)",
            "signal",
            "SIGKILL ended rank 1 at step 9",
        ),
        ("time.sleep(600)", "stall", "rank 1 was at sitecustomize.py"),
    ],
)
@pytest.mark.forks("gputui")
def test_one_rank_that_dies_or_hangs_ends_the_run_with_its_own_error(plant, code, kind, words):
    plant(code, step=9, rank=1)
    verdict = verdict_of(*DDP, *sets(checks__max_stall_s=12 if kind == "stall" else "off"), code=3)
    assert verdict["cause"]["kind"] == kind
    assert words in verdict["headline"]
    assert leftovers(verdict) == []
    if kind == "stall":
        assert "backward" in verdict["stalls"][0]["stacks"]["0"]


def test_the_documented_workload_runs_on_two_ranks_and_ranks_that_differ_fail(tmp_path, plant):
    page = (ROOT / "docs" / "own-workloads.md").read_text()
    for name, body in re.findall(r"`([\w.-]+)`[^`\n]*:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(body)
    plant("weights[0].data[0, 0] += 1e-3", step=200, rank=1)
    command = re.search(r"^gputui (.*)", page, re.MULTILINE)[1].split()
    verdict = verdict_of(*command, "--device", "cpu", code=1)
    assert {name: status for name, status in statuses(verdict).items() if status != "skip"} == {
        "completed": "pass",
        "finite": "pass",
        "loss": "pass",
        "replicas": "fail",
    }
    assert (verdict["metrics"]["parameters"], verdict["metrics"]["throughput_unit"]) == (
        18 * 128 + 1,
        "samples/s",
    )


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_card_check_sums_over_its_ranks_and_notices_a_wrong_sum(importable, is_broken):
    if is_broken:
        code = "real = dist.all_reduce; dist.all_reduce = lambda values: (real(values), values[7].add_(1))"
        importable(
            "sitecustomize",
            f"import os\nif os.environ.get('RANK') == '1': import torch.distributed as dist; {code}",
        )
    settings = sets(steps=4, size=128, copy_mb=1, round_s=0.01)
    verdict = verdict_of("--preset", "gpu-check", "--nproc", "2", "--device", "cpu", *settings)
    assert statuses(verdict)["all_reduce"] == ("fail" if is_broken else "pass")
    assert ("rank 1 got 6 wrong sums" in verdict["headline"]) == is_broken
    assert [card["rank"] for card in verdict["metrics"]["cards"]] == [0, 1]
