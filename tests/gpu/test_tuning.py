"""Speed-ups and `tune` on a real card."""

import pytest

from support import same_model
from support.commands import script, torchrun, verdict_of
from support.tuning import said, scout_of, sped_up

pytestmark = pytest.mark.gpu

ALL = "workers,tf32,cudnn_benchmark,fused_optimizer,bf16,channels_last,cuda_graphs"


def test_cuda_graphs_keep_accumulated_gradients_and_the_outputs_that_a_script_holds():
    arguments = ("plain", "cuda", "accumulating")
    _, lines = sped_up(ALL, *arguments)
    _, bare = sped_up(None, *arguments)
    assert (said(lines, "copy is its own:"), said(lines, "logits:")) == ("True", "torch.float32 6")
    assert float(said(lines, "weights:")) == pytest.approx(float(said(bare, "weights:")), abs=0.1)


@pytest.mark.parametrize(
    ("speedups", "arguments"),
    [("workers,tf32,bf16,cuda_graphs", "trainer"), (ALL, "lightning"), ("cuda_graphs", "plain compiled")],
    ids=["trainer", "lightning", "compiled"],
)
def test_cuda_graphs_work_under_a_framework_and_on_a_scripts_own_compile(speedups, arguments):
    verdict, _ = sped_up(speedups, *arguments.split(), "cuda")
    assert (verdict["status"], verdict["notices"]) == ("passed", [])
    assert verdict["environment"]["speedups"] == speedups.split(",")


def test_two_ranks_on_one_card_are_sped_up_and_train_as_they_do_bare():
    verdict, lines = sped_up(ALL, "plain", "cuda", launcher=torchrun(2))
    assert (verdict["status"], verdict["environment"]["world_size"]) == ("passed", 2)
    assert verdict["environment"]["speedups"] == ALL.split(",")
    _, bare = sped_up(None, "plain", "cuda")
    assert float(said(lines, "weights:")) == pytest.approx(float(said(bare, "weights:")), abs=0.1)


@pytest.mark.parametrize("traits", [[], ["compiled"]], ids=["eager", "compiled"])
@pytest.mark.alone
def test_fp32_is_found_however_small_the_model_and_names_its_remedy(traits):
    def remedies(verdict):
        return [finding["remedy"] for finding in verdict["findings"] if finding["kind"] == "fp32_matmul"]

    command = script("tunable", "plain", "cuda", "short", *traits)
    assert remedies(verdict_of("run", *command, code=0)) == [{"speedups": "tf32"}]
    assert remedies(verdict_of("run", "--speedups", "tf32", *command, code=0)) == []


@pytest.mark.parametrize("name", same_model.CASES)
def test_no_speed_up_trains_another_model(name):
    same_model.assert_it_trains_the_same_model(name, "cuda")


def test_compiled_blocks_are_replayed_and_draw_the_same():
    same_model.assert_a_stack_trains_as_it_does_bare("no_checkpointing,cuda_graphs", "cuda")


def test_a_scout_says_how_long_the_gpu_works_and_what_one_pass_in_place_of_two_would_save():
    scout = scout_of("replay,fused_optimizer", "plain", "cuda", "accumulating")
    assert "replay" in scout.changes and 0 < scout.profile.busy_ms < scout.usual_ms
    assert scout.profile.kinds_ms["convolutions"] > 0 and "tunable.py" in scout.profile.sync_lines[0]
    assert scout.larger_batch[:3] == (4, 2, 2) and 0.4 < scout.larger_batch.gpu_share < 0.8
