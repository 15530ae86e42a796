"""NVML's faults, scripted over readings from a real card."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from gputui.protocol.series import GpuSeries
from gputui.runs import store
from gputui.runs.run import Run
from gputui.tui.app import GpuTui
from support.commands import SCRIPTED_NVML, SCRIPTS, verdict_of
from support.recordings import recording
from support.screens import sees

SCRIPTED = str(SCRIPTED_NVML)
READ = """
import sys, time
from gputui.events import to_json
from gputui.hardware.gpus import find_gpus
nvml = find_gpus()
[card.sample() for card in nvml.cards]
time.sleep(0.11)
cards = [[card.info, card.sample(own_pids={1})] for card in nvml.cards]
sys.stdout.buffer.write(to_json([nvml.problem, cards]))
"""
FIELDS = {"busy_pct", "sm_pct", "tensor_pct", "dram_pct", "used_bytes", "power_w", "energy_j"}
FIELDS |= {"temperature_c", "clock_mhz", "clock_events"}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([SCRIPTED, os.environ.get("PYTHONPATH", SCRIPTED)]))
    return lambda **script: monkeypatch.setenv("SCRIPTED_NVML", json.dumps(script))


def read():
    problem, cards = json.loads(subprocess.check_output([sys.executable, "-c", READ]))
    return problem, [info | sample for info, sample in cards]


@pytest.mark.parametrize(
    ("fail", "unknown"),
    [
        ({}, set()),
        ({"nvmlDeviceGetUtilizationRates": "NOT_SUPPORTED"}, {"busy_pct"}),
        ({"nvmlDeviceGetMemoryInfo": "NOT_SUPPORTED"}, {"used_bytes"}),
        ({"nvmlDeviceGetTotalEnergyConsumption": "UNKNOWN"}, {"energy_j"}),
        ({"nvmlGpmQueryDeviceSupport": "FUNCTION_NOT_FOUND"}, {"sm_pct", "tensor_pct", "dram_pct"}),
        ({"nvmlGpmSampleGet": "NO_PERMISSION"}, {"sm_pct", "tensor_pct", "dram_pct"}),
        ({"nvmlDeviceGetCurrentClocksEventReasons": "FUNCTION_NOT_FOUND"}, set()),
        ({"nvmlDeviceGetTemperatureV": "missing", "nvmlDeviceGetFieldValues": "NOT_SUPPORTED"}, set()),
    ],
)
def test_a_field_that_fails_is_unknown_and_the_others_go_on(script, fail, unknown):
    script(fail=fail)
    _, (card,) = read()
    assert FIELDS - set(card) == unknown
    assert card["name"].startswith("NVIDIA H")


@pytest.mark.parametrize(
    ("error", "words"), [("LIBRARY_NOT_FOUND", "NVML not found"), ("LIB_RM_VERSION_MISMATCH", "reboot")]
)
def test_nvml_that_does_not_start_is_named(script, error, words):
    script(fail={"nvmlInit": error})
    problem, cards = read()
    assert words in problem
    assert cards == []


def test_a_junk_name_gets_a_fallback(script):
    script(fail={"nvmlDeviceGetName": "junk"})
    assert read()[1][0]["name"] == "NVIDIA GPU 0"


def test_a_lost_card_leaves_the_others(script):
    script(cards=3, fail={"nvmlDeviceGetUtilizationRates": "GPU_IS_LOST@1"})
    assert [card.get("lost", False) for card in read()[1]] == [False, True, False]


@pytest.mark.parametrize(
    ("call", "problem", "cards"),
    [("nvmlInit", "NVML has not answered", 0), ("nvmlDeviceGetUtilizationRates", None, 1)],
)
def test_a_call_that_blocks_does_not_hold_up_the_run(script, call, problem, cards):
    script(fail={call: "block"})
    # It trains only once the call has blocked, and then waits for the host's readings to go on.
    source = "import gputui, pacing; pacing.wait_for_file('nvml-is-blocked'); gputui.step(1.0); "
    source += "pacing.wait_for_a_new('hostsample')"
    shutil.copy(SCRIPTS / "pacing.py", ".")
    verdict = verdict_of("run", "--", sys.executable, "-c", source, code=0)
    run = Run(store.find("last"))
    assert (verdict["status"], run.nodes[0].host.nvml_problem, len(run.cards)) == ("passed", problem, cards)
    assert not any(len(card.series[GpuSeries.BUSY_PCT]) for card in run.cards.values())


def test_processes_are_counted_and_a_hosts_ids_match_none_of_ours(script):
    script(fail={"nvmlDeviceGetComputeRunningProcesses": "FUNCTION_NOT_FOUND"})
    assert "processes" not in read()[1][0]
    script()
    assert (read()[1][0]["processes"], read()[1][0]["own_processes"]) == (1, 0)


def test_ids_that_stand_for_no_process_are_not_counted_beside_real_ones(script):
    script(pids=[0, 4_000_000, 2**32 - 1])
    assert read()[1][0]["processes"] == 1


@pytest.mark.parametrize(("jobs", "words"), [({"pids": []}, "Passes when"), ({}, "Jobs on the GPUs: 8")])
def test_eight_cards_and_shared_memory_fit_on_a_small_home_screen(script, terminal, jobs, words):
    script(cards=8, fail={"nvmlDeviceGetMemoryInfo": "NOT_SUPPORTED@7"}, **jobs)
    terminal.start(size=(80, 24))
    terminal.expect(words, "shared", "gpu-check", "Latest runs", *(f"{index} H200" for index in range(8)))


async def test_eight_ranks_and_their_cards_fit_on_a_small_live_screen():
    folder = recording()
    records = [json.loads(line) for line in folder.events_path(0).read_text().splitlines()]
    with folder.events_path(0).open("w") as file:
        for record, number in itertools.product(records, range(8)):
            changes = {"rank": number, "index": number, "uuid": f"GPU-{number}"}
            record |= {"world_size": 8} if record["type"] == "device" else {}
            print(
                json.dumps(record | {key: changes[key] for key in changes.keys() & record.keys()}), file=file
            )
    async with GpuTui(folder).run_test(size=(80, 24)) as pilot:
        await sees(pilot, "Verdict")
        await pilot.press("v")
        screen = await sees(pilot, "8 ranks")
    assert all(re.search(rf"│ {number} +50 .* {number} +100%", screen) for number in range(8))
    assert "Step time" in screen
