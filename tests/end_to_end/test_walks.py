"""The commands of getting started and of the walks do what their pages say.

As for a reader, they take a GPU if there is one, and otherwise the CPU.
"""

import json
import re
import shutil

import pytest

from support.commands import ROOT, findings_of, statuses
from support.manual import DOCS, WALKS, transcripts

pytestmark = pytest.mark.forks("gputui")


class Walk:
    """A page whose commands have all run, each with the exit code that the page expects."""

    def __init__(self, name, folder):
        self.reader = transcripts.Reader(folder)
        self.results = list(self.reader.follow((DOCS / name).read_text()))
        assert [words for result in self.results if (words := transcripts.surprise(result))] == []

    def output(self, start):
        """What the first command that starts so has printed."""
        return next(result.stdout for result in self.results if result.command.startswith(start))


@pytest.fixture
def walk(tmp_path):
    return lambda name: Walk(name, tmp_path)


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_walk_has_a_test():
    names = ["getting-started", "new-machine", "not-learning", "slow-script"]
    assert [page.stem for page in WALKS] == names


@pytest.mark.forks()
def test_getting_started(walk):
    done = walk("getting-started.md")
    assert "✓ PASS  Training works on the" in done.output("gputui --preset tiny-gpt")
    assert json.loads(done.output("gputui show last --json"))["passed"] is True

    limited = done.reader.verdict("last")
    assert statuses(limited) == {"exit": "pass", "finite": "pass", "learning": "pass", "loss": "pass"}
    assert {"val_loss", "val_acc"} <= set(limited["metrics"]["logged"])

    for recording, words in {
        "tiny-gpt": "Training works on the H200",
        "gpu-check": "H100 80GB HBM3 computes correctly",
        "qwen-smoke-warm": "100% of the reference for this card",
        "script-slow-data": "▲ input_bound",
        "script-lora": "10.2× faster",
        "script-oom": "Out of memory",
        "script-nans": "nans.py:71",
        "profiled": "of a profiled step",
    }.items():
        assert words in " ".join(done.output(f"gputui show tests/recordings/{recording}").split())
    assert files_in(done.reader.clone / "tests/recordings") == files_in(ROOT / "tests/recordings")


def test_the_app_opens_a_recording_and_leaves_it_as_it_was(terminal, tmp_path):
    original = ROOT / "tests/recordings/tiny-gpt"
    copy = shutil.copytree(original, tmp_path / "tiny-gpt")
    terminal.start("show", "./tiny-gpt")
    terminal.expect("Training works on the H200", "matches_cpu")
    terminal.press("v")
    terminal.expect("Step time", "VRAM", "of 151 GB")
    terminal.press("q")
    terminal.expect("exit code 0")
    assert files_in(copy) == files_in(original)


def test_check_a_new_machine(walk):
    done = walk("walks/new-machine.md")
    assert re.search(r"(?m)^[✓–] device ", done.output("gputui doctor"))
    card, training = (done.reader.verdict(name) for name in ("gpu-check", "tiny-gpt"))
    on_cpu = card["environment"]["device_kind"] == "cpu"
    assert card["status"] == ("unchecked" if on_cpu else "passed")
    named = {"products", "ecc", "rows", "sustained", "throttling", "burst", "bandwidth", "pcie"}
    assert named <= set(statuses(card))
    checks = statuses(training)
    assert checks["loss"] == "pass"
    assert {checks[name] for name in ("matches_cpu", "stable", "throttling")} == {
        "skip" if on_cpu else "pass"
    }
    assert "Training works on the" in (done.reader.clone / "machine.html").read_text()


@pytest.mark.forks("gputui", "torch", "trials")
def test_speed_up_a_slow_script(walk):
    done = walk("walks/slow-script.md")
    slow, fast = done.reader.verdict("slow"), done.reader.verdict("fast")
    assert (slow["passed"], fast["passed"]) == (True, True)
    assert fast["metrics"]["final_loss"] == pytest.approx(slow["metrics"]["final_loss"], rel=0.01)
    assert {one["kind"]: one["remedy"] for one in slow["findings"]}["input_bound"] == {"speedups": "auto"}
    # The gain, and whether the budget lasts, depend on the machine. But workers must apply, and do no harm.
    assert re.search(r"(?m)^. (kept|no gain|not proved|not tried) +workers ", done.output("gputui tune"))
    assert re.search(r"(?m)^. slow +baseline", done.output("gputui compare"))


@pytest.mark.forks("gputui", "torch")
def test_find_why_a_run_does_not_learn(walk):
    done = walk("walks/not-learning.md")
    before, after = done.reader.verdict("before"), done.reader.verdict("after")
    assert statuses(before) == {"exit": "pass", "finite": "pass", "learning": "fail"}
    assert "head.bias, head.weight" in findings_of(before)["not_in_optimizer"]
    assert after["passed"]
    assert "not_in_optimizer" not in findings_of(after)
    assert before["metrics"]["logged"]["val_acc"]["max"] < 0.35
    assert after["metrics"]["logged"]["val_acc"]["max"] > 0.8

    compared = done.output("gputui compare")
    assert re.search(r"before +\(0\.\d+\)", compared)
    assert all(words in compared for words in ("after is best", "The code differs", "parameters against"))
    assert not (done.reader.clone / "my_finetune.py").exists()
