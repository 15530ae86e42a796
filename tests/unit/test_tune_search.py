"""The search of `tune` and its proof, on simulated trials."""

import itertools
from collections import Counter

import numpy as np
import pytest

from gputui.analysis.tuning.measurement import Measurement
from gputui.protocol.speedups import SpeedUp, in_order
from gputui.protocol.trials import Choice, StepProfile
from gputui.report.text.terminal import as_text
from gputui.report.views import tuning
from gputui.trials.tune import candidates
from gputui.trials.tune.budget import Budget
from gputui.trials.tune.result import result_of
from gputui.trials.tune.search import SpeedSearch
from support.simulation import (
    Script,
    outcomes,
    plateau_losses,
    product,
    reasons,
    rough_losses,
    smooth_losses,
    tune,
)

ALL = " ".join(SpeedUp)


def launch_bound(changes):
    """bf16 slows it until graphs take the launches away. tf32 does part of what bf16 does."""
    if "replay" in changes:
        return (3.1 if "bf16" in changes else 1.9 if "tf32" in changes else 1.15) * (
            1.3 if "compile" in changes else 1
        )
    return 0.8 if "bf16" in changes else 1.2 if "tf32" in changes else 1


def requests(script, purpose=None):
    return [request for one in script.log if purpose in (None, one.purpose) for request in one.requests]


def diverging(name, step, share_of_runs=1):
    def losses(random, steps, changes):
        values = smooth_losses(random, steps, changes)
        if name in changes and random.random() < share_of_runs:
            values[step:] = 100
        return values

    return losses


@pytest.mark.parametrize(
    ("noise", "losses"), [(0.02, smooth_losses), (0.15, rough_losses), (0.02, plateau_losses)]
)
def test_idle_changes_are_rarely_kept_and_harmless_ones_rarely_blamed(noise, losses):
    usable = "workers tf32 bf16"
    results = [tune(Script(usable, product(workers=2), noise, losses), seed)[0] for seed in range(100)]
    seen = Counter(pair for result in results for pair in outcomes(result).items())
    assert seen["workers", "kept"] >= 90
    assert max(seen["tf32", "kept"], seen["bf16", "kept"]) <= 5
    assert sum(count for (_, outcome), count in seen.items() if outcome == "changes_results") <= 10
    proved = [result for result in results if result.interval]
    assert sum(result.interval[0] < 2 < result.interval[1] for result in proved) >= 0.88 * len(proved)


def test_where_nothing_helps_a_gain_is_rarely_claimed():
    results = [tune(Script("tf32 workers", product(), noise=0.1), seed)[0] for seed in range(100)]
    assert sum(bool(result.speedups) for result in results) <= 5
    nothing = next(result for result in results if not result.speedups)
    assert (nothing.speedup, nothing.command, nothing.interval) == (1, None, None)


@pytest.mark.parametrize("width", [1, 6])
def test_changes_that_only_pay_together_are_found_and_proved_in_fresh_runs_that_take_turns(width):
    script = Script(ALL, launch_bound, noise=0.01, width=width)
    result, _ = tune(script, seed=1)
    assert result.command == "gputui run --speedups bf16,compile,replay -- python train.py"
    assert result.interval[0] < 3.1 * 1.3 < result.interval[1] and result.steps_compared >= 300
    proof = requests(script, "proving")[-8:]
    assert [bool(request.changes) for request in proof] == [False, True, True, False] * 2
    draws = Counter(request.pace.draw for request in requests(script))
    assert [draws[request.pace.draw] for request in proof] == [2] * 8


def test_what_was_compared_exactly_has_only_its_time_proved():
    script = Script("replay workers", product(replay=2, workers=1.5), 0.01, draws=False)
    result, _ = tune(script, seed=0)
    assert (result.speedups, result.pairs, result.steps_compared) == (["workers", "replay"], 3, 0)
    assert {request.pace.steps for request in requests(script)} == {0}
    assert "Its results match the plain ones" in as_text(tuning.report(result, 200))


@pytest.mark.parametrize("width", [1, 3])
def test_a_fine_tune_with_steps_of_seconds_has_its_result_in_three_minutes_though_compiling_never_ends(width):
    gain = product(replay=4, no_checkpointing=1.7)
    times = {"step_ms": 1500, "start_s": 30, "capture_s": 45, "compile_s": 9000, "width": width}
    result, spent_s = tune(Script("replay no_checkpointing compile", gain, **times), 0, budget_s=600)
    assert (result.speedups, result.confirmed) == (["no_checkpointing", "replay"], True)
    assert result.interval[0] < 6.8 < result.interval[1]
    assert result.first_result_s < 180 and spent_s <= 600
    assert "it had not compiled after" in reasons(result)["compile"]


@pytest.mark.parametrize(
    ("profile", "words"),
    [({"kinds": {"products": 1}}, "take only 0%"), ({"data_share": 0.6}, "waits for data")],
)
def test_it_ends_early_where_the_profile_leaves_nothing_to_compile(profile, words):
    script = Script("replay compile cudnn_benchmark", product(replay=2), 0.01, **profile)
    result, spent_s = tune(script, 0, budget_s=600)
    assert result.speedups == ["replay"] and spent_s < 120 and not result.out_of_time
    assert words in reasons(result)["compile"] and words in reasons(result)["cudnn_benchmark"]


def test_one_that_cannot_be_paused_is_kept_by_the_gpus_own_time():
    result, _ = tune(Script("replay cudnn_benchmark", product(replay=2, cudnn_benchmark=1.2), 0.01), 0)
    assert result.speedups == ["cudnn_benchmark", "replay"]


@pytest.mark.parametrize(
    ("step_ms", "data_ms", "busy_ms", "is_kept"),
    [(41, 0, 25, True), (41, 0, 36, False), (39, 12, 25, False), (30, 5, 25, True)],
    ids=["on_a_slower_host", "with_more_gpu_time", "starved", "starved_but_faster"],
)
def test_a_weighed_gain_is_believed_unless_the_whole_trial_speaks_against_it(
    step_ms, data_ms, busy_ms, is_kept
):
    best = timed(40, "workers", profile=StepProfile(34, {}, []))
    trial = timed(step_ms, "workers", "compile", data_ms=data_ms, profile=StepProfile(busy_ms, {}, []))
    trial.choice.gains[SpeedUp.COMPILE] = 1.3
    assert candidates.gains(frozenset({SpeedUp.COMPILE}), trial, best) == is_kept


@pytest.mark.parametrize(
    ("gains", "is_tried"), [({"replay": 4}, False), ({}, False), ({"replay": 1.05}, True)]
)
def test_compiling_is_left_out_where_it_would_cost_padded_graphs_that_save_more(gains, is_tried):
    choice = Choice(["replay"], [], gains, {}, {}, {}, pads_with_dropout=True)
    profile = StepProfile(150, {"elementwise": 60}, [])
    best = Measurement(changes=frozenset({SpeedUp.REPLAY}), usual_ms=160, choice=choice, profile=profile)
    assert (candidates.why_it_cannot_gain(candidates.CANDIDATES[1], best) is None) == is_tried


def test_a_script_that_ends_while_its_workers_start_is_not_said_to_wait_for_data():
    best = timed(70, "workers", chose=True, is_settled=False, data_ms=65)
    found = [candidates.why_it_cannot_gain(candidate, best) for candidate in candidates.CANDIDATES[:2]]
    assert found == [None, "the script ends too soon to be profiled"]


def test_the_result_starts_with_what_was_kept_and_what_does_not_apply_takes_one_line():
    script = Script("workers replay fused_optimizer", product(workers=1.5, replay=2), 0.01)
    lines = as_text(tuning.report(tune(script, 0)[0], 200)).splitlines()[2:6]
    assert [line.split()[2] for line in lines[:2]] == ["replay", "workers"] and "no gain" in lines[2]
    assert lines[3].startswith("– does not apply: cache_data, tf32, ")


def test_of_two_changes_that_do_the_same_one_is_kept():
    def gain(changes):
        return (2 if changes & {"tf32", "bf16"} else 1) * (1.5 if "workers" in changes else 1)

    assert tune(Script(ALL, gain, noise=0.01), seed=0)[0].speedups in (
        ["workers", "tf32"],
        ["workers", "bf16"],
    )


def test_a_change_that_slows_does_not_hide_one_that_helps():
    script = Script("workers fused_optimizer", product(workers=0.5, fused_optimizer=1.3), 0.01)
    assert tune(script, seed=0)[0].speedups == ["fused_optimizer"]


@pytest.mark.parametrize(("step", "share_of_runs"), [(24, 1), (250, 1), (250, 0.6)])
def test_a_change_that_breaks_training_is_named_and_the_others_are_kept(step, share_of_runs):
    losses = diverging("bf16", step, share_of_runs)
    result, _ = tune(Script(ALL, product(workers=1.7, bf16=1.5), 0.01, losses), seed=2)
    assert (result.speedups, result.confirmed) == (["workers"], True)
    assert [name for name, outcome in outcomes(result).items() if outcome == "changes_results"] == ["bf16"]


def test_the_change_that_crashes_a_bundle_is_found_and_those_suspected_before_it_are_kept():
    script = Script(ALL, product(bf16=2, replay=2), 0.01, fails=lambda changes: "fused_optimizer" in changes)
    result, _ = tune(script, seed=0)
    assert result.speedups == ["bf16", "replay"]
    assert [row.name for row in result.tried if row.outcome == "failed"] == ["fused_optimizer"]


def test_a_script_that_crashes_with_any_speed_up_comes_to_an_end():
    result, _ = tune(Script("replay workers bf16", product(), fails=bool), seed=0)
    assert [row.name for row in result.tried if row.outcome == "failed"] == ["workers", "bf16", "replay"]


@pytest.mark.parametrize("name", ["replay", "no_checkpointing", "attention", "cache_data"])
def test_each_of_autos_is_found_among_idle_ones(name):
    result, _ = tune(Script(ALL, product(**{name: 2}), 0.01), seed=0)
    assert (result.speedups, result.code) == ([name], f'import gputui\ngputui.speed_up("{name}")')


@pytest.mark.parametrize("in_the_scout", [True, False])
def test_a_change_that_turns_itself_off_in_the_scout_or_the_proof_is_not_kept(in_the_scout):
    script = Script("workers attention replay", product(workers=1.5, attention=1.5, replay=1.5), 0.01)
    script.turns_off = lambda pace: ["attention"] if in_the_scout or not pace.choosing else []
    result, _ = tune(script, seed=0)
    assert (result.speedups, result.confirmed) == (["workers", "replay"], True)
    assert (outcomes(result)["attention"], reasons(result)["attention"]) == ("failed", "it was turned off")


def test_a_change_that_crashes_only_beside_another_is_the_one_to_go():
    script = Script("bf16 compile", product(bf16=2), 0.01, fails=lambda changes: len(changes) == 2)
    result, _ = tune(script, seed=0)
    assert result.speedups == ["bf16"]
    assert [(row.name, row.reason) for row in result.tried if row.outcome == "failed"] == [
        ("compile", "It broke.")
    ]


@pytest.mark.parametrize("budget_s", [5, 20, 60, 120, 300])
def test_any_budget_is_kept_and_only_what_was_proved_is_claimed(budget_s):
    result, spent_s = tune(Script(ALL, product(workers=2), 0.01, width=1), 0, budget_s)
    assert spent_s <= budget_s
    assert bool(result.speedups) == result.confirmed
    assert result.confirmed or budget_s < 120


@pytest.mark.parametrize("draws", [True, False])
def test_a_stop_gives_the_best_so_far_and_says_whether_it_is_confirmed(draws):
    result, _ = tune(Script("workers", product(workers=2), 0.01, draws=draws), 0, stop_after_s=40)
    assert (result.speedups, result.confirmed, result.interval is None) == (["workers"], not draws, draws)


def slow_to_compile():
    usable = "workers tf32 bf16 compile replay"
    return Script(usable, launch_bound, 0.01, step_ms=70, start_s=17, compile_s=110, width=6)


def test_the_default_budget_holds_a_slow_compile_and_a_whole_proof():
    result, spent_s = tune(slow_to_compile(), 0, 600)
    assert (result.speedups, result.out_of_time) == (["bf16", "compile", "replay"], False)
    assert spent_s <= 600 and result.steps_compared >= 200


def test_a_compile_that_the_budget_cuts_is_told_and_the_rest_is_proved():
    result, spent_s = tune(slow_to_compile(), 0, 300)
    assert result.speedups == ["bf16", "replay"] and result.confirmed
    assert result.out_of_time and spent_s <= 300
    assert "it had not compiled after" in reasons(result)["compile"]
    assert "A larger --budget may find more" in as_text(tuning.report(result, 200))


@pytest.mark.parametrize("budget_s", range(240, 420, 10))
def test_a_compile_that_leaves_no_time_for_its_proof_costs_no_other_gain(budget_s):
    result, spent_s = tune(slow_to_compile(), 0, budget_s)
    assert {"bf16", "replay"} <= set(result.speedups) and spent_s <= budget_s
    assert "compile" in result.speedups or result.out_of_time


def test_a_gain_whose_proof_the_budget_cuts_is_not_called_no_gain():
    results = [
        tune(Script("workers", product(workers=1.3), 0.15, width=1), seed, 45)[0] for seed in range(20)
    ]
    cut = [one for one in results if "before more were made" in reasons(one)["workers"]]
    assert cut and all(outcomes(one)["workers"] == "not_tried" and one.out_of_time for one in cut)
    assert "not proved" in as_text(tuning.report(cut[0], 200))


def straying(runs):
    """The loss of these runs with bf16, counted from 0, is nearly three times as high from step 50."""
    numbers = itertools.count()

    def losses(random, steps, changes):
        values = smooth_losses(random, steps, changes)
        if "bf16" in changes and next(numbers) in runs:
            values[50:] *= 2.8
        return values

    return Script("bf16", product(bf16=2), 0.01, losses, width=8)


def test_a_loss_that_strays_once_in_the_proof_is_blamed_only_against_more_baselines_and_is_never_kept():
    script = straying({2})
    assert outcomes(tune(script, 0)[0])["bf16"] == "changes_results"
    assert [bool(request.changes) for request in script.log[-1].requests] == [False] * 4
    hurried, _ = tune(straying({2}), 0, budget_s=200)
    assert (outcomes(hurried)["bf16"], hurried.speedups, hurried.out_of_time) == ("not_tried", [], True)
    assert "no time to see whether the baseline's strays" in reasons(hurried)["bf16"]


def test_a_stop_after_a_loss_has_strayed_in_the_proof_keeps_nothing():
    _, spent_s = tune(straying({2}), 0)
    for stop_after_s in range(90, int(spent_s), 10):
        result, _ = tune(straying({2}), 0, stop_after_s=stop_after_s)
        assert (result.stopped, result.speedups) == (True, [])


def test_workers_that_change_the_draws_are_held_to_the_losses_and_the_others_are_kept():
    script = Script("workers bf16", product(workers=1.7, bf16=1.5), 0.01, diverging("workers", 250))
    found = outcomes(tune(script, seed=0)[0])
    assert (found["bf16"], found["workers"]) == ("kept", "changes_results")


# What the first baseline may miss


def timed(step_ms, *names, plain_ms=None, **more):
    why_not = {name: "it does not apply" for name in SpeedUp if name != "workers"}
    choice = Choice(in_order(names), [], {}, why_not, {}, {}, plain_ms=plain_ms)
    changes, losses = frozenset(in_order(names)), np.ones(300)
    return Measurement(changes=changes, usual_ms=step_ms, choice=choice, losses=losses, turn_s=50, **more)


def search_after(*rounds):
    """The search, and what it asks for next, when its rounds have given these measurements."""
    search = SpeedSearch(frozenset(SpeedUp), Budget(600, lambda: 550))
    plan = search.plan()
    asked = next(plan)
    for measurements in rounds:
        asked = plan.send(measurements)
    return search, asked


def test_a_baseline_that_saw_only_a_slow_start_is_run_again_before_any_claim():
    rounds = [timed(250)], [timed(22, "workers", plain_ms=53, chose=True)]
    search, asked = search_after(*rounds)
    assert (search.proved, asked.purpose) == (None, "measuring the baseline")
    assert asked.requests[0].pace.least_s == 50
    search, _ = search_after(*rounds, [timed(53, slow_steps=100)])
    assert search.proved.ratio.value == pytest.approx(53 / 22)


def test_a_scout_whose_script_ends_while_it_chooses_is_timed_and_profiled_in_a_fresh_run():
    rounds = [timed(53)], [timed(30, "workers", chose=True, is_settled=False)]
    (request,) = search_after(*rounds)[1].requests
    assert (request.changes, request.pace.is_profiled, request.pace.choosing) == ({"workers"}, True, None)
    search, _ = search_after(*rounds, [timed(22, "workers", profile=StepProfile(20, {}, []))])
    result = result_of(search, ["python"], stopped=True)
    assert (result.speedup, result.limit.gpu_ms) == (pytest.approx(53 / 22), 20)


def test_a_claim_is_withdrawn_as_soon_as_a_pair_contradicts_it():
    rounds = [timed(53)], [timed(22, "workers", plain_ms=53, chose=True)]
    assert search_after(*rounds)[0].proved.ratio.value == pytest.approx(53 / 22)
    pauses = {"pause_ms": 50, "first_pause": 400}
    search, _ = search_after(*rounds, [timed(53, **pauses), timed(22, "workers", **pauses)])
    assert search.proofs[0].ratio.value == pytest.approx(103 / 72)
