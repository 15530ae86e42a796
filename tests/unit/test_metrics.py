"""The metrics table."""

import json
import math

import msgspec
import pytest

from gputui.analysis.compare.comparison import compare
from gputui.analysis.judge import judge
from gputui.analysis.metrics.table import COMPARED, METRICS, Column, Metrics
from gputui.report.export.markdown import comparison_text
from gputui.runs.groups import grouped
from gputui.runs.run import Run
from support.recordings import RECORDINGS, recording


def test_without_an_energy_counter_power_gives_an_estimate():
    counted = judge(Run(recording("gpu-check"))).metrics
    estimated = judge(Run(recording("gpu-check", lambda record: record.pop("energy_j", None)))).metrics
    assert (counted.energy_estimated, estimated.energy_estimated) == (False, True)
    assert estimated.energy_j == pytest.approx(counted.energy_j, rel=0.05)


# As the first release printed them. Later ones may only add to these.
RELEASED_KEYS = set(json.loads((RECORDINGS / "script-syncs" / "verdict.json").read_text())["metrics"])
GROUP_KEYS = {"label", "runs", "repeats", "median_step_ms", "throughput", "throughput_unit", "peak_mem_gb"}
GROUP_KEYS |= {"final_loss", "energy_per_step_j", "speedup", "interval", "outcome", "scaling_efficiency"}
GROUP_KEYS |= {"computation_pct", "failures"}


def test_the_table_keeps_every_released_key():
    assert set(METRICS) >= RELEASED_KEYS
    assert set(compare(grouped([recording(), recording()])).as_document()["groups"][0]) >= GROUP_KEYS


def test_a_verdict_that_was_stored_without_a_metric_still_opens():
    metrics = msgspec.json.decode(b'{"steps": 3, "final_loss": "nan"}', type=Metrics, strict=False)
    assert (metrics.steps, metrics.timed_steps, metrics.phase_ms, metrics.mfu_pct) == (3, 0, {}, None)
    assert math.isnan(metrics.final_loss)


@pytest.mark.parametrize(
    ("name", "shown", "hidden"),
    [("qwen-smoke", "step", "latency"), ("phi2-inference", "latency", "step"), ("gpu-check", "burst", "p95")],
)
def test_each_kind_of_run_has_its_own_labels(name, shown, hidden):
    labels = dict(judge(Run(recording(name))).figures)
    assert (shown in labels, hidden in labels) == (True, False)


def test_one_row_of_the_table_reaches_the_figures_the_comparison_and_the_trackers(monkeypatch):
    row = METRICS["mean_step_ms"]._replace(label="mean", column=Column("mean step"))
    monkeypatch.setitem(METRICS, "mean_step_ms", row)
    monkeypatch.setitem(COMPARED, "mean_step_ms", row.column)
    verdict, comparison = judge(Run(recording())), compare(grouped([recording(), recording()]))
    mean_ms = verdict.metrics.mean_step_ms
    assert dict(verdict.figures)["mean"] == f"{mean_ms:.1f} ms"
    assert comparison.as_document()["groups"][1]["mean_step_ms"] == mean_ms
    assert "| mean step |" in comparison_text(comparison)
    assert verdict.metrics.numbers()["mean_step_ms"] == mean_ms


def test_a_verdict_that_was_stored_with_fewer_metrics_is_printed_with_all():
    stored = msgspec.json.decode(b'{"steps": 3}', type=Metrics)
    assert list(msgspec.to_builtins(stored)) == list(METRICS)
