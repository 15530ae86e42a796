"""Scripts that mark the line of each of their faults, and the assertions that the CPU and the GPU share."""

import re
from pathlib import Path

from gputui.protocol.series import StepSeries
from gputui.runs.folder import RunFolder
from gputui.runs.run import Run
from support.commands import SCRIPTS, findings_of, script, statuses, torchrun, verdict_of

SILENT_BUGS = {
    *("grads_not_cleared", "not_in_optimizer", "double_softmax", "loss_broadcast", "eval_mode"),
    *("clip_before_unscale", "same_shuffle", "duplicate_batches", "replicas_differ", "gpu_unused"),
}
NANS = {
    "input": ("input", None),
    "forward": ("forward", "blocks.1.1"),
    "checkpointed": ("forward", "blocks.1.1"),
    "compiled": ("forward", "blocks.1.1"),
    "masked_row": ("forward", "blocks.0"),
    "loss": ("loss", None),
    "no_labels": ("loss", None),
    "backward": ("backward", "blocks.1.1"),
    "always_skipped": ("backward", "blocks.1.1"),
    "update": ("update", "blocks.0.keys"),
}
STANDSTILLS = {
    "no_rate": "no weight changed in 30 steps: the learning rate stays 0",
    "rounds_away": "the updates round away",
    "rebuilt": "the optimizer holds other weights",
    "frozen": "are frozen",
    "no_backward": "backward() is never called",
    "detached": "the loss is cut off from the weights",
    "only_decay": "only weight decay moves the weights",
    "never_stepped": "step() is never called",
    "cleared_too_early": "the weights have no gradients",
    "all_skipped": "the scaler skips each step",
    "zero": "the loss and the gradients stay exactly 0",
    "hidden_nan": "the weights are not finite",
}


def blamed(name):
    """Each word after a `# blamed:` in a script, with the number of its line."""
    lines = enumerate((SCRIPTS / f"{name}.py").read_text().splitlines(), 1)
    marks = [(re.search(r"  # blamed: (.*)", line), number) for number, line in lines]
    return [(word, number) for mark, number in marks if mark for word in mark[1].split()]


def run_of(verdict):
    return Run(RunFolder(Path(verdict["path"])))


def silent_bugs(verdict):
    return {kind: what for kind, what in findings_of(verdict).items() if kind in SILENT_BUGS}


def assert_each_mistake_is_named_at_its_line(device):
    verdict = verdict_of("run", *script("mistakes", device, "wrong"), code=0)
    expected = [(kind, f"mistakes.py, line {number}") for kind, number in blamed("mistakes")]
    assert [(one.kind, one.line) for one in run_of(verdict).mistakes] == expected
    found = silent_bugs(verdict)
    assert set(found) == SILENT_BUGS - {"replicas_differ", "gpu_unused"}
    assert "head.bias, head.weight" in found["not_in_optimizer"]
    assert "(16, 1) to (16, 16)" in found["loss_broadcast"]
    assert (verdict["status"], verdict["notices"]) == ("passed", [])


def assert_the_healthy_twins_are_silent(device):
    verdict = verdict_of("run", *script("mistakes", device, "right"), code=0)
    assert (silent_bugs(verdict), verdict["notices"], statuses(verdict)["learning"]) == ({}, [], "pass")


def assert_replicas_show(device, way, expected):
    verdict = verdict_of("run", *torchrun(2), SCRIPTS / "replicas.py", device, way, code=0)
    assert (list(silent_bugs(verdict)), verdict["notices"]) == (expected, [])


def assert_a_plain_job_is_silent(library):
    verdict = verdict_of("run", *script("libraries", library), code=0)
    assert (silent_bugs(verdict), verdict["notices"], statuses(verdict)["learning"]) == ({}, [], "pass")


def assert_a_standstill_fails(device, way):
    verdict = verdict_of("run", *script("standstills", device, way), code=1)
    assert (statuses(verdict)["learning"], STANDSTILLS[way] in verdict["headline"]) == ("fail", True)


def assert_each_nan_is_traced(device):
    verdict = verdict_of("run", "--profile", "nan", *script("nans", device, *NANS), code=1)
    lines = dict(blamed("nans"))
    # Each process runs 30 steps, and has its fault in the sixth.
    expected = [
        (30 * index + 6, where, module, f"nans.py:{lines[name]}")
        for index, (name, (where, module)) in enumerate(NANS.items())
    ]
    assert [(one.step, one.where, one.module, one.line) for one in run_of(verdict).origins] == expected
    assert verdict["cause"]["origin"] == {"where": "input", "module": None, "line": expected[0][3]}


def assert_masks_and_overflows_are_not_blamed(device):
    verdict = verdict_of("run", "--profile", "nan", *script("nans", device, "healthy", "overflows"), code=0)
    assert (verdict["status"], verdict["notices"], run_of(verdict).origins) == ("passed", [], [])
    assert 0 < len(run_of(verdict).lead.series[StepSeries.SKIPPED]) < 20
