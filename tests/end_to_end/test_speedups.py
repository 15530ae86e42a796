"""`gputui run --speedups`, and the code that does the same by hand."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import same_model
from support.commands import SCRIPTS, gputui, script, strict_json, torchrun
from support.tuning import assert_the_pasted_code_trains_to_the_same_weights, pasted, said, sped_up, trial_of

pytestmark = pytest.mark.forks("gputui", "torch", "trials")

SIMPLE = "workers,fused_optimizer,bf16,channels_last"
IN_BF16_AND_CHANNELS_LAST, AS_IT_WAS = "pass True torch.bfloat16 False", "pass False torch.float32 True"


def test_training_is_sped_up_while_evaluation_copies_and_keys_stay_and_the_run_says_so():
    plain, bare = sped_up(None, "plain", "telling")
    verdict, lines = sped_up(f"tf32,{SIMPLE}", "plain", "telling")
    assert (verdict["status"], verdict["environment"]["speedups"]) == ("passed", SIMPLE.split(","))
    assert verdict["notices"] == ["tf32 was not applied: it does not train on an NVIDIA GPU."]
    assert lines[:25] == [IN_BF16_AND_CHANNELS_LAST] * 24 + [AS_IT_WAS]
    assert (said(lines, "copy is its own:"), said(lines, "logits:")) == ("True", "torch.float32 6")
    assert said(lines, "keys:") == said(bare, "keys:").replace("fused: None", "fused: True")
    assert float(said(lines, "weights:")) == pytest.approx(float(said(bare, "weights:")), abs=0.05)

    assert f"sped up: {SIMPLE}" in gputui("show", verdict["id"]).stdout.splitlines()[0]
    comparison = strict_json(gputui("compare", plain["id"], verdict["id"], "--json").stdout)
    assert comparison["differences"]["speedups"] == [None, SIMPLE]


def test_the_pasted_code_does_the_same_in_a_plain_loop():
    _, applied, by_hand = assert_the_pasted_code_trains_to_the_same_weights(SIMPLE, "plain", "telling")
    assert applied == by_hand


@pytest.mark.forks("gputui", "libraries")
def test_the_pasted_code_does_the_same_under_trainer():
    _, applied, by_hand = assert_the_pasted_code_trains_to_the_same_weights("workers,bf16", "trainer")
    assert said(applied, "workers:") == said(by_hand, "workers:") != "0"


@pytest.mark.forks("gputui", "libraries")
def test_the_pasted_code_does_the_same_under_lightning():
    code, applied, by_hand = assert_the_pasted_code_trains_to_the_same_weights(SIMPLE, "lightning", "telling")
    assert IN_BF16_AND_CHANNELS_LAST in applied and "speed_up(model.net)" in code
    assert said(applied, "fused:") == said(by_hand, "fused:") == "True"


@pytest.mark.forks("gputui", "libraries")
def test_and_where_lightning_clips_the_gradients_of_a_fused_optimizer():
    _, _, by_hand = assert_the_pasted_code_trains_to_the_same_weights(
        "fused_optimizer", "lightning", "clipped"
    )
    assert said(by_hand, "fused:") == "True"


@pytest.mark.parametrize("holder", ["[optimizer]", "{optimizer}"], ids=["named", "unnamed"])
def test_the_pasted_code_leaves_the_scripts_variables_alone(holder):
    source = f"""if True:
        import torch
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.state[model.bias].update(
            step=torch.tensor(9.0), exp_avg=torch.zeros(1), exp_avg_sq=torch.ones(1)
        )
        optimizers = {holder}
        del optimizer
        group = group_ = weight = state = fuse = speed_up = "mine"
        for step in range(30):
            output = model(torch.ones(4))
            output.sum().backward()
            next(iter(optimizers)).step()
        print(output.dtype, next(iter(optimizers)).param_groups[0]["fused"])
        print({{group, group_, weight, state, fuse, speed_up}})
    """
    Path("mine.py").write_text(source)
    code = trial_of("fused_optimizer,bf16", file="mine.py").code
    printed = subprocess.check_output([sys.executable, "-c", pasted(source, code)], text=True)
    assert printed == "torch.float32 True\n{'mine'}\n" and "speed_up_(model)" in code


@pytest.mark.parametrize("loop", ["wgan", "accumulating_by_hand"])
def test_a_model_that_is_trained_every_few_steps_is_sped_up(loop):
    _, lines = sped_up("bf16", loop, file=SCRIPTS / "late_models.py")
    assert {line for line in lines if line.startswith("second:")} == {"second: torch.bfloat16"}


@pytest.mark.parametrize("loop", ["idle_optimizer", "bare_weights"])
def test_the_search_for_models_ends_though_none_comes(loop):
    _, lines = sped_up("bf16", loop, file=SCRIPTS / "late_models.py")
    assert said(lines, "calls go to:") == "torch.nn.modules.module"


def test_a_verdict_lists_no_speed_up_that_found_nothing_to_apply_to():
    verdict, _ = sped_up("bf16", "bare_weights", file=SCRIPTS / "late_models.py")
    assert verdict["environment"]["speedups"] == []


def test_no_code_fuses_an_optimizer_that_cannot_be_fused_along_with_one_that_can():
    (line,) = trial_of("fused_optimizer", "two_kinds").code.splitlines()
    assert line.startswith("# Where the SGD is made")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.forks("gputui")
def test_a_compiled_model_keeps_its_keys_and_is_not_compiled_twice():
    _, lines, _ = assert_the_pasted_code_trains_to_the_same_weights("compile", "plain", "telling")
    # The training passes print nothing, as they are compiled.
    assert f"pass {said(lines, 'pass')}" == AS_IT_WAS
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
    assert "".join(lines).count("torch.bfloat16") == 48


def test_workers_give_the_same_data_when_a_dataset_changes_or_is_read_twice_at_once():
    assert sped_up("workers", "changing")[1] == sped_up(None, "changing")[1]


def test_late_unfreezing_validation_and_copies_of_a_bare_rnn_work_as_they_do_bare():
    verdict, lines = sped_up(SIMPLE, "odd")
    assert (said(lines, "late:"), said(lines, "types:")) == ("0 False", "torch.float32 False")
    assert any("first gradient late" in notice for notice in verdict["notices"])
    _, _, by_hand = assert_the_pasted_code_trains_to_the_same_weights("bf16", "odd")
    assert said(by_hand, "late:") == "0 False"


def test_a_stream_that_does_not_share_itself_out_gets_no_workers():
    verdict, _ = sped_up("workers", "plain", "stream")
    assert verdict["environment"]["speedups"] == [] and "would repeat all of it" in verdict["notices"][0]


@pytest.mark.parametrize(("names", "words"), [("bf61", "bf16"), (",", "at least one of: workers")])
def test_a_wrong_name_is_refused(names, words):
    done = gputui("run", "--speedups", names, *script("tunable", "plain"))
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize("name", same_model.CASES)
def test_no_speed_up_trains_another_model(name):
    same_model.assert_it_trains_the_same_model(name, "cpu")
