"""`gputui open`."""

import json

import pytest

from gputui.runs import store
from support.commands import gputui, series_of, statuses, verdict_of


def test_a_limit_that_a_log_cannot_show_is_skipped_and_its_numbers_are_not_the_cards(tmp_path):
    (tmp_path / "x.log").write_text("step 1 loss: 0.5 tflops: 300\nstep 2 loss: 0.4 tflops: 310\n")
    verdict = verdict_of("open", "x.log", "--set", "checks.max_peak_mem_gb=1", code=0)
    assert statuses(verdict) == {"finite": "pass", "learning": "pass", "memory": "skip"}
    assert (verdict["metrics"]["sustained_tflops"], series_of(verdict)["tflops"]) == (None, [300, 310])


def test_open_judges_a_file_as_run_judges_a_command(tmp_path):
    history = [{"step": 10, "loss": 2.0}, {"step": 10, "eval_loss": 2.2}, {"step": 20, "loss": 1.0}]
    history.append({"step": 20, "train_loss": 1.5, "train_runtime": 9})
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}, indent=2))
    series = series_of(verdict_of("open", "trainer_state.json", code=0))
    assert (series["loss"], series["val_loss"]) == ([2, 1], [2.2])

    (tmp_path / "nan.log").write_text("iter 10: loss 4.0000, time 80.50ms\niter 20: loss nan, time 81.00ms\n")
    assert verdict_of("open", "nan.log", code=1)["cause"]["step"] == 20

    ending = 'Traceback (most recent call last):\n  File "t.py", line 3, in f\n    g()\nValueError: bad\n'
    (tmp_path / "died.log").write_text("step 1 loss 0.5\n" + ending)
    assert "ValueError: bad (t.py, line 3)" in verdict_of("open", "died.log", code=3)["headline"]

    (tmp_path / "null.jsonl").write_text('{"step": 1, "loss": 0.5}\n{"step": 2, "loss": null}\n')
    assert verdict_of("open", "null.jsonl", code=0)["status"] == "unchecked"

    (tmp_path / "hole.csv").write_text("step,loss\n1,0.5\n2,#DIV/0!\n")
    verdict = verdict_of("open", "hole.csv", code=0)
    assert (verdict["status"], verdict["notices"]) == (
        "unchecked",
        ["Line 3: '#DIV/0!' under 'loss' is not a number."],
    )


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [("a.log", "hello\n", "looked for a loss"), ("b.json", '{"log_history": [{"loss"', "not valid JSON")],
)
def test_a_file_with_no_metrics_says_so_and_makes_no_run(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    done = gputui("open", name)
    assert (done.returncode, store.scan()[0]) == (2, [])
    assert words in done.stderr
