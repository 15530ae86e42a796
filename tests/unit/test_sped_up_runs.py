"""Figures, findings and words for a run whose step time changes as speed-ups come and go."""

import io
from dataclasses import replace

import numpy as np
import pytest

from gputui.analysis.judge import judge
from gputui.analysis.metrics import progress, speedups
from gputui.analysis.tuning.measurement import measure_trial
from gputui.data.series import Series
from gputui.protocol.speedups import in_order
from gputui.protocol.trials import Choice, Pace, TrialReport
from gputui.report.charts.chart import draw
from gputui.report.export.formats import FORMATS
from gputui.report.panels import steps
from gputui.report.panels.panel import View
from gputui.report.text.terminal import as_text
from gputui.report.views import whole_run
from gputui.report.views.speedups import gain
from gputui.runs import cache
from gputui.runs.run import Run
from support.recordings import recording
from support.sped_up import BEGAN, FAST_MS, FLOPS, PLAIN_MS, TOKENS, sped_up_run

GAIN = "6.4× faster: 1,060 → 165 ms a step, with no_checkpointing and replay. Outputs and gradients match."


def verdict_of(*arguments, **options):
    return judge(Run(sped_up_run(*arguments, **options)))


def remedies(*arguments, **options):
    return {finding.kind: finding.remedy for finding in verdict_of(*arguments, **options).findings}


def test_the_figures_are_those_of_the_settled_steps_and_replay_hides_no_work():
    verdict = verdict_of(marked=[80])
    metrics = verdict.metrics
    assert (verdict.status, verdict.findings) == ("passed", [])
    assert metrics.median_step_ms == metrics.mean_step_ms == metrics.p95_step_ms == FAST_MS
    assert (metrics.timed_steps, metrics.gpu_busy_pct, metrics.phase_ms["forward"]) == (39, 97, 0.4 * FAST_MS)
    assert metrics.time_pct["data"] == pytest.approx(100 / FAST_MS)
    assert metrics.throughput == pytest.approx(8000 / FAST_MS)
    assert (metrics.flops_per_step, metrics.tokens_per_s) == (FLOPS, pytest.approx(1000 * TOKENS / FAST_MS))
    assert metrics.mfu_pct == pytest.approx(4.9, abs=0.1)
    assert metrics.speedup == pytest.approx(PLAIN_MS / FAST_MS)


def test_the_time_left_follows_a_change_within_a_few_steps():
    run = Run(sped_up_run(66, has_ended=False))
    assert progress.seconds_to(run, 1066) == pytest.approx(FAST_MS)


def test_a_run_that_ends_just_after_a_change_still_has_figures():
    assert verdict_of(61).metrics.median_step_ms == PLAIN_MS


@pytest.mark.parametrize("ends_at", [200, 360])
def test_a_speed_up_that_is_turned_off_is_no_slowing_and_no_spike(ends_at):
    verdict = verdict_of(400, began={"replay": 10}, ended={"replay": ends_at})
    assert [finding.kind for finding in verdict.findings] == ["launch_bound"]
    assert (verdict.metrics.mean_step_ms, verdict.metrics.speedup, gain(verdict)) == (PLAIN_MS, None, [])


def test_a_run_that_is_too_short_to_time_its_gain_says_so():
    used = {"type": "facts", "rank": 0, "speedups": ["cache_data"]}
    words = as_text([gain(verdict_of(9, more=[used]))])
    assert words.strip() == "Too few steps to time the gain of cache_data."
    assert gain(verdict_of(9, more=[used], asked=["cache_data"])) == []


def test_steps_that_do_get_slower_are_found_across_the_checks_that_recur():
    slowing = {"series": lambda step: {"step_ms": 100 + step}, "marked": range(80, 400, 20)}
    assert "slowing_down" in remedies(400, **slowing)


def test_a_resumed_job_has_its_changes_at_its_own_steps():
    resumed = {"type": "progress", "rank": 0, "by": "trainer", "steps_before": 500}
    run = Run(sped_up_run(ended={"replay": 80}, more=[resumed]))
    assert speedups.changes(run) == [
        (550, "no_checkpointing", True),
        (560, "replay", True),
        (580, "replay", False),
    ]


def test_a_run_that_is_opened_from_its_cache_has_the_same_changes(monkeypatch):
    monkeypatch.setattr(cache, "WORTH_IT_BYTES", 0)
    folder = sped_up_run(ended={"replay": 80})
    assert speedups.changes(Run(folder)) == speedups.changes(Run(folder))
    assert (folder.path / "cache.npz").exists()


@pytest.mark.parametrize(("leak_gb", "kinds"), [(0, []), (0.01, ["memory_growth"])])
def test_memory_that_captures_take_is_no_leak_and_hides_none(leak_gb, kinds):
    def taken_gb(step):
        return 3 + step // 20 / 2 + leak_gb * step

    marked = range(80, 400, 20)
    assert list(remedies(399, marked=marked, series=lambda step: {"allocated_gb": taken_gb(step)})) == kinds
    assert list(remedies(399, marked=marked, heap_gb=taken_gb)) == kinds


@pytest.mark.parametrize(("epoch_steps", "kinds"), [(1000, []), (50, ["memory_growth"])])
def test_ram_may_grow_for_an_epoch_while_samples_are_cached(epoch_steps, kinds):
    epochs = {"type": "progress", "rank": 0, "by": "loader", "steps_per_epoch": epoch_steps}
    options = {"more": [epochs | {"epoch": 1, "epoch_step": 1}], "heap_gb": lambda step: 2 + step / 100}
    assert list(remedies(400, began={"cache_data": 5}, **options)) == kinds


def test_the_pools_of_graphs_are_no_fragmentation():
    assert remedies(series=lambda step: {"peak_mem_gb": 20, "reserved_gb": 80}) == {}


def test_auto_is_the_remedy_until_the_run_has_had_it():
    assert remedies(began={}, asked=[]) == {"launch_bound": {"speedups": "auto"}}
    assert remedies(began={}) == {"launch_bound": {"speedups": "cuda_graphs"}}
    assert remedies(asked=[], fast_busy_pct=20) == {"launch_bound": {"speedups": "cuda_graphs"}}
    waiting = {"began": {}, "series": lambda step: {"data_ms": 900, "forward_ms": 50, "backward_ms": 50}}
    assert remedies(asked=["workers"], **waiting) == {"input_bound": {"speedups": "auto"}}
    assert remedies(**waiting) == {"input_bound": None}


@pytest.mark.parametrize(
    ("began", "ending"),
    [
        (BEGAN, GAIN),
        ({"fused_optimizer": 9}, "a step, with fused_optimizer."),
        ({"workers": 9}, "with workers. Any random augmentation draws differently."),
        ({"bf16": 1, "replay": 9}, "with replay, on top of bf16. Outputs and gradients match."),
    ],
)
def test_the_gain_is_told_with_no_more_than_was_checked(began, ending):
    assert as_text([gain(verdict_of(began=began))]).strip().endswith(ending)


@pytest.mark.parametrize(("asked", "how"), [(["auto"], "--speedups auto"), ([], "from gputui.speed_up()")])
def test_the_text_and_the_exports_have_the_gain(asked, how):
    run = Run(sped_up_run(asked=asked))
    text = as_text(whole_run.report(run, run.verdict(), 120, color=False))
    assert text.endswith(f"{GAIN}\n") and how in text
    for kind in ("markdown", "html"):
        FORMATS[kind].write(run, run.verdict(), file := io.StringIO())
        assert GAIN in file.getvalue()


@pytest.mark.parametrize(
    ("count", "ended", "labels"),
    [
        (100, {}, ["no_checkpointing╎", "╎replay"]),
        (3000, {}, ["╎no_checkpointing, replay"]),
        (200, {"replay": 150}, ["╎no_checkpointing", "replay off"]),
    ],
)
def test_the_chart_marks_the_changes(count, ended, labels):
    run = Run(sped_up_run(count, ended=ended))
    panel = steps.step_time(run, run.verdict().metrics, View())
    assert [label for label in labels if label not in as_text(panel.body(60, 12))] == []
    for columns, rows in [(6, 1), (12, 3), (38, 7)]:
        assert max(map(len, as_text(panel.body(columns, rows)).splitlines())) <= columns


@pytest.mark.parametrize(("columns", "rows"), [(36, 6), (48, 9), (76, 15)])
def test_a_mark_keeps_its_label_between_the_edge_and_the_next_mark(columns, rows):
    run = Run(recording("script-lora"))
    chart = as_text(steps.step_time(run, run.verdict().metrics, View()).body(columns, rows))
    assert "replay" in chart
    assert "cache_data" in chart


def test_a_mark_whose_line_the_fall_hides_is_still_named():
    run = Run(recording("script-lora"))
    chart = steps.step_time(run, run.verdict().metrics, View()).chart
    assert "replay +3" in as_text(draw(replace(chart, x_range=(0, 280)), 36, 6))


@pytest.mark.parametrize("x", [np.arange(1.0, 9), np.array([1.0, 2, 5, 9])])
@pytest.mark.parametrize("after", [0, 2, 3, 20])
def test_the_rest_of_a_series(x, after):
    rest = Series.of(x, 10 * x).after(after)
    assert (list(rest.x), list(rest.y)) == (list(x[x > after]), list(10 * x[x > after]))


def test_a_trial_times_no_capture_and_no_step_from_before_it():
    run = Run(sped_up_run(30, began={"replay": 14}, marked=[20, 29]))
    report = TrialReport(run.steps_made, 1, False, [], [], Choice([], [], {}, {}, {}, {}))
    measured = measure_trial(
        frozenset(in_order(["replay"])), Pace(1, 9), run, run.verdict(), report, start_s=1
    )
    assert measured.step_ms == FAST_MS and measured.one_off_s > 3 * 3.8
