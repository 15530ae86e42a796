"""A misspelt name, or a bare string in place of a declared one, is a type error."""

import subprocess
import sys

from support.commands import ROOT

START = """
from gputui.analysis.metrics.table import Metrics
from gputui.data.run import RunData
from gputui.probe.transport.sender import Sender
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.series import GpuSeries, StepSeries
def use(run: RunData, sender: Sender, metrics: Metrics) -> None:
    run.lead.series[StepSeries.LOSS]
    sender.row(1, {StepSeries.LOSS: 1.0})
"""
MISTAKES = [
    'run.lead.series["loss"]',
    "run.lead.series[StepSeries.LOS]",
    "run.lead.series[GpuSeries.BUSY_PCT]",
    'sender.row(1, {"los": 1.0})',
    'sender.notice("probe", "")',
    "run.has_notice(Topic.PROBE)",
    'sender.stage("training")',
    "sender.facts(Facts(paramters=3))",
    "metrics.median_ms",
]


def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    file = tmp_path / "mistakes.py"
    file.write_text(START + "".join(f"    {line}\n" for line in MISTAKES))
    done = subprocess.run([sys.executable, "-m", "mypy", file], cwd=ROOT, capture_output=True, text=True)
    flagged = {int(line.split(":")[1]) for line in done.stdout.splitlines() if ": error:" in line}
    first = START.count("\n") + 1
    assert flagged == set(range(first, first + len(MISTAKES))), done.stdout
