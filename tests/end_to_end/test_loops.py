"""Each kind of training loop, unmodified: the recorded losses against the script's own."""

import pytest

from gputui.protocol.series import Phase
from support.loops import assert_bystanders_work_as_they_do_bare, assert_recorded_as_it_ran, watch_loops

LOOPS = ["plain", "accumulating", "scaled", "two_optimizers", "gan", "by_hand", "closure", "checkpointed"]
LOOPS += ["scaled_twice", "by_hand_beside_an_optimizer"]
LOOPS += ["sharded_scaler", "two_loaders", "two_batches_a_step", "functional", "chunked"]
LOOPS += ["updating_in_backward", "logging", "compiled_up_to_the_update"]
LOOPS += ["signed", "with_saliency", "peeking", "compiled_after_warming_up"]
LOOPS += ["attacked", "sharpness_aware", "skipping_batches", "adding_gradients_by_hand"]
LOOPS += ["long_by_hand_beside_an_optimizer"]
LOOPS += ["with_odd_groups", "dividing_by_what_is_left", "summing_a_short_group"]
LOOPS += ["caching_gradients", "caching_gradients_behind_a_hook"]
LOOPS += ["loader_and_evaluation", "compiled", "accelerated", "trainer", "lightning"]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    return watch_loops(tmp_path_factory.mktemp("loops"), "cpu", LOOPS)


@pytest.mark.parametrize("name", LOOPS)
def test_the_losses_are_the_scripts_own_and_its_results_do_not_change(watched, name):
    assert_recorded_as_it_ran(watched[1][name])


def test_the_run_passes_with_no_extra_step_and_no_notice(watched):
    verdict, _, extra_rows = watched
    assert (verdict["status"], verdict["notices"], extra_rows) == ("passed", [], [])


def test_tracing_exporting_and_pickling_between_steps_work_as_they_do_bare():
    assert_bystanders_work_as_they_do_bare("cpu")


def test_a_step_that_the_scaler_skips_is_marked(watched):
    assert [row["skipped"] for row in watched[1]["scaled"][2]] == ["", "", "", "", "1", *[""] * 7]


def test_step_times_add_up_to_wall_time_and_a_pause_is_not_a_forward_pass(watched):
    rows = watched[1]["loader_and_evaluation"][2]
    wall_ms = 1000 * (float(rows[-1]["time"]) - float(rows[0]["time"]))
    assert sum(float(row["step_ms"]) for row in rows[1:]) == pytest.approx(wall_ms, abs=0.1)
    phases = {phase: float(rows[6].get(phase.series) or 0) for phase in Phase}
    assert (phases[Phase.OTHER] + phases[Phase.EVALUATION], phases[Phase.FORWARD]) == pytest.approx((300, 5))
    assert sum(phases.values()) == pytest.approx(float(rows[6]["step_ms"]))
    assert {row["lr"] for row in rows} == {"0.05"}
