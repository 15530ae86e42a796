"""What the probe writes, held against the records that the recorder reads."""

import math
import select
import subprocess
import sys
import threading

import pytest

from gputui import events
from gputui.probe.transport import sender as probe
from gputui.recorder import pipe as recorder
from support.commands import ROOT
from support.processes import wait_for


@pytest.fixture
def pipe(tmp_path):
    return recorder.Pipe(tmp_path / "pipe")


def received(pipe):
    lines = []
    while select.select(list(pipe.descriptors), [], [], 0.02)[0]:
        lines += pipe.records()
    return [events.decode(line) for line in lines]


def test_nan_inf_and_gaps_arrive_as_they_were(pipe):
    sender = probe.Sender(str(pipe.path), rank=3)
    sender.row(1, {"loss": math.nan, "lr": 0.1})
    sender.row(2, {"loss": -math.inf})
    sender.close()
    records = received(pipe)
    assert {record.rank for record in records} == {3}
    assert [repr(value) for record in records for value in record.series["loss"]] == ["nan", "-inf"]
    assert [value for record in records for value in record.series.get("lr", []) if value] == [0.1]


def test_long_records_from_many_ranks_stay_whole_and_need_only_the_standard_library(pipe):
    code = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from gputui.probe.transport.sender import Sender
sender = Sender({str(pipe.path)!r}, int(sys.argv[1]))
for _ in range(20):
    sender.send("failure", kind="exception", message="m", stack=sys.argv[1] * 50_000)
sender.close(60)
"""
    ranks = [subprocess.Popen([sys.executable, "-S", "-c", code, str(rank)]) for rank in range(4)]
    records = []
    wait_for(lambda: records.extend(received(pipe)) or len(records) == 80)
    assert [rank.wait() for rank in ranks] == [0] * 4
    assert all(record.stack == str(record.rank) * 50_000 for record in records)


def test_a_recorder_that_does_not_read_blocks_no_step_and_loses_none(pipe):
    sender = probe.Sender(str(pipe.path))
    for step in range(1, 100_001):
        sender.row(step, {"loss": step / 7, "step_ms": step / 3})
    threading.Thread(target=sender.close, args=(60,)).start()
    steps = []
    wait_for(
        lambda: steps.extend(s for record in received(pipe) for s in record.step) or len(steps) >= 100_000
    )
    assert steps == list(range(1, 100_001))
