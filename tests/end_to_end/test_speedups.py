"""`gputui run --speedups`, and `gputui.speed_up()`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import same_model
from support.commands import SCRIPTS, gputui, script, strict_json, torchrun
from support.tuning import said, sped_up

pytestmark = pytest.mark.forks("gputui", "torch", "trials")

SIMPLE = "workers,fused_optimizer,bf16,channels_last"
IN_BF16_AND_CHANNELS_LAST, AS_IT_WAS = "pass True torch.bfloat16 False", "pass False torch.float32 True"


def test_training_is_sped_up_while_evaluation_copies_and_keys_stay_and_the_run_says_so():
    plain, bare = sped_up(None, "plain", "telling")
    verdict, lines = sped_up(f"tf32,{SIMPLE}", "plain", "telling")
    assert (verdict["status"], verdict["environment"]["speedups"]) == ("passed", SIMPLE.split(","))
    assert verdict["notices"] == ["tf32 was not applied: it does not train on an NVIDIA GPU."]
    passes = [line for line in lines if line.startswith("pass ")]
    assert passes[-23:-1] == [IN_BF16_AND_CHANNELS_LAST] * 21 + [AS_IT_WAS]
    assert (said(lines, "copy is its own:"), said(lines, "logits:")) == ("True", "torch.float32 6")
    assert said(lines, "keys:") == said(bare, "keys:").replace("fused: None", "fused: True")
    assert float(said(lines, "weights:")) == pytest.approx(float(said(bare, "weights:")), abs=0.05)

    assert f"sped up: {SIMPLE}" in gputui("show", verdict["id"]).stdout.splitlines()[0]
    comparison = strict_json(gputui("compare", plain["id"], verdict["id"], "--json").stdout)
    assert comparison["differences"]["speedups"] == [None, SIMPLE]


def starting_with(line):
    Path("mine.py").write_text(f"import gputui; {line}\n" + (SCRIPTS / "tunable.py").read_text())
    return "mine.py"


def test_a_script_that_asks_for_them_itself_trains_to_the_same_weights_with_and_without_a_recorder():
    _, applied = sped_up("fused_optimizer,bf16", "plain")
    file = starting_with('gputui.speed_up("fused_optimizer", "bf16")')
    verdict, watched = sped_up(None, "plain", file=file)
    alone = subprocess.run([sys.executable, file, "plain", "short"], capture_output=True, text=True)
    assert (
        said(applied, "weights:") == said(watched, "weights:") == said(alone.stdout.splitlines(), "weights:")
    )
    assert verdict["environment"]["speedups"] == ["fused_optimizer", "bf16"]
    assert sorted(alone.stderr.splitlines()) == [
        "gputui: bf16 is in use.",
        "gputui: fused_optimizer is in use.",
    ]


def test_names_in_the_script_are_added_to_those_on_the_command_line():
    verdict, _ = sped_up("bf16", "plain", file=starting_with('gputui.speed_up("fused_optimizer")'))
    assert verdict["environment"]["speedups"] == ["fused_optimizer", "bf16"]


def test_a_wrong_name_in_a_script_is_refused():
    done = subprocess.run(
        [sys.executable, starting_with('gputui.speed_up("bf61")')], capture_output=True, text=True
    )
    assert "ValueError: There is no speed-up 'bf61'. There are auto, workers," in done.stderr


@pytest.mark.parametrize(
    ("speedups", "arguments"),
    [("workers,bf16", "trainer"), (SIMPLE, "lightning"), ("fused_optimizer", "lightning clipped")],
)
@pytest.mark.forks("gputui", "libraries")
def test_they_work_under_a_framework(speedups, arguments):
    (_, bare), (verdict, lines) = (sped_up(names, *arguments.split()) for names in (None, speedups))
    assert (verdict["environment"]["speedups"], verdict["notices"]) == (speedups.split(","), [])
    assert float(said(lines, "weights:")) == pytest.approx(float(said(bare, "weights:")), abs=0.05)


@pytest.mark.parametrize("launcher", [("--", sys.executable), torchrun(2)], ids=["alone", "two_ranks"])
def test_auto_keeps_what_is_faster_and_says_what_it_gained(launcher):
    verdict, lines = sped_up("auto", launcher=launcher, file=SCRIPTS / "recomputing.py")
    assert (verdict["status"], verdict["environment"]["speedups"]) == ("passed", ["no_checkpointing"])
    assert verdict["metrics"]["speedup"] == pytest.approx(2)
    assert {line for line in lines if line.startswith("runs of the block:")} == {
        "runs of the block: 2, then 1"
    }
    assert "× faster: 200 → 100 ms a step, with no_checkpointing." in gputui("show", verdict["id"]).stdout


@pytest.mark.parametrize("loop", ["wgan", "accumulating_by_hand"])
def test_a_model_that_is_trained_every_few_steps_is_sped_up(loop):
    _, lines = sped_up("bf16", loop, file=SCRIPTS / "late_models.py")
    assert [line for line in lines if line.startswith("second:")][-2:] == ["second: torch.bfloat16"] * 2


@pytest.mark.parametrize("loop", ["idle_optimizer", "bare_weights"])
def test_the_search_for_models_ends_though_none_comes(loop):
    _, lines = sped_up("bf16", loop, file=SCRIPTS / "late_models.py")
    assert said(lines, "calls go to:") == "torch.nn.modules.module"


def test_a_verdict_lists_no_speed_up_that_found_nothing_to_apply_to():
    verdict, _ = sped_up("bf16", "bare_weights", file=SCRIPTS / "late_models.py")
    assert verdict["environment"]["speedups"] == []


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.forks("gputui")
def test_a_compiled_model_keeps_its_keys_and_is_not_compiled_twice():
    verdict, lines = sped_up("compile", "plain", "telling")
    # Compiled passes print nothing. The first two are plain, and so are some of the check's.
    assert verdict["environment"]["speedups"] == ["compile"]
    assert sum(line.startswith("pass True") for line in lines) < 8
    assert "_orig_mod" not in said(lines, "keys:") and said(lines, "copy is its own:") == "True"
    verdict, _ = sped_up("fused_optimizer,compile", "plain", "compiled")
    assert verdict["notices"] == ["compile was not applied: the script already uses it."]


@pytest.mark.parametrize("way", ["torchrun", "lightning"])
@pytest.mark.forks("gputui", "libraries")
def test_each_rank_is_sped_up(way):
    if way == "torchrun":
        verdict, lines = sped_up(SIMPLE, "plain", "telling", launcher=torchrun(2))
    else:
        verdict, lines = sped_up(SIMPLE, "lightning", "ddp", "telling")
    assert (verdict["environment"]["world_size"], verdict["environment"]["speedups"]) == (
        2,
        SIMPLE.split(","),
    )
    assert (
        "".join(lines).count("torch.bfloat16") == 2 * 23
    )  # All but the first two passes, and one of the check's.


def test_workers_give_the_same_data_when_a_dataset_changes_or_is_read_twice_at_once():
    assert sped_up("workers", "changing")[1] == sped_up(None, "changing")[1]


def test_late_unfreezing_validation_and_copies_of_a_bare_rnn_work_as_they_do_bare():
    verdict, lines = sped_up(SIMPLE, "odd")
    assert (said(lines, "late:"), said(lines, "types:")) == ("0 False", "torch.float32 False")
    assert verdict["status"] == "passed"


def test_a_stream_that_does_not_share_itself_out_gets_no_workers():
    verdict, _ = sped_up("workers", "plain", "stream")
    assert verdict["environment"]["speedups"] == [] and "would repeat all of it" in verdict["notices"][0]


@pytest.mark.parametrize(("names", "words"), [("bf61", "bf16"), (",", "at least one of: auto")])
def test_a_wrong_name_is_refused(names, words):
    done = gputui("run", "--speedups", names, *script("tunable", "plain"))
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize("name", same_model.CASES)
def test_no_speed_up_trains_another_model(name):
    same_model.assert_it_trains_the_same_model(name, "cpu")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.forks("gputui")
def test_checkpointed_blocks_are_compiled_one_by_one_and_draw_the_same():
    same_model.assert_a_stack_trains_as_it_does_bare("compile", "cpu")
