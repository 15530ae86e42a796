"""The search of `tune` and its proof, on simulated trials."""

import itertools
from collections import Counter

import pytest

from gputui.protocol.speedups import SpeedUp
from gputui.report.text.terminal import as_text
from gputui.report.views import tuning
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
    """bf16 slows it until CUDA graphs take the launches away. tf32 does part of what bf16 does."""
    if "cuda_graphs" in changes:
        return 3.1 if "bf16" in changes else 1.9 if "tf32" in changes else 1.15
    return 0.8 if "bf16" in changes else 1.2 if "tf32" in changes else 1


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


@pytest.mark.parametrize("width", [1, 8])
def test_changes_that_only_pay_together_are_found_and_proved_in_fresh_runs_that_take_turns(width):
    script = Script(ALL, launch_bound, noise=0.01, width=width)
    result, _ = tune(script, seed=1)
    assert result.command == "gputui run --speedups bf16,cuda_graphs -- python train.py"
    assert result.interval[0] < 3.1 < result.interval[1] and result.steps_compared >= 300
    proof = [request for one in script.log if one.purpose == "proving" for request in one.requests]
    assert [bool(request.changes) for request in proof] == [False, True, True, False] * 2
    draws = Counter(request.pace.draw for one in script.log for request in one.requests)
    assert [draws[request.pace.draw] for request in proof] == [2] * 8


def test_of_two_changes_that_do_the_same_one_is_kept():
    def gain(changes):
        return (2 if changes & {"tf32", "bf16"} else 1) * (1.5 if "workers" in changes else 1)

    assert tune(Script(ALL, gain, noise=0.01), seed=0)[0].speedups in (
        ["workers", "tf32"],
        ["workers", "bf16"],
    )


def test_a_change_that_slows_does_not_hide_one_that_helps():
    script = Script("workers fused_optimizer", product(workers=0.5, fused_optimizer=1.3), 0.01, data_share=0)
    assert tune(script, seed=0)[0].speedups == ["fused_optimizer"]


@pytest.mark.parametrize(("step", "share_of_runs"), [(24, 1), (250, 1), (250, 0.6)])
def test_a_change_that_breaks_training_is_named_and_the_others_are_kept(step, share_of_runs):
    losses = diverging("bf16", step, share_of_runs)
    result, _ = tune(Script(ALL, product(workers=1.7, bf16=1.5), 0.01, losses), seed=2)
    assert (result.speedups, result.confirmed) == (["workers"], True)
    assert [name for name, outcome in outcomes(result).items() if outcome == "changes_results"] == ["bf16"]


def test_the_change_that_crashes_a_bundle_is_found():
    script = Script(ALL, product(bf16=2), 0.01, fails=lambda changes: "fused_optimizer" in changes)
    result, _ = tune(script, seed=0)
    assert result.speedups == ["bf16"]
    assert [(row.name, row.reason) for row in result.tried if row.outcome == "failed"] == [
        ("fused_optimizer", "on top of workers: It broke.")
    ]


@pytest.mark.parametrize("name", ["replay", "no_checkpointing", "attention", "cache_data"])
def test_a_change_that_needs_no_compiler_is_found_or_blamed_as_the_others_are(name):
    result, _ = tune(Script(ALL, product(**{name: 2}), 0.01), seed=0)
    assert (result.speedups, result.code) == ([name], f'import gputui\ngputui.speed_up("{name}")')
    harmful = Script(name, product(**{name: 2}), 0.01, diverging(name, 250))
    assert outcomes(tune(harmful, seed=0)[0])[name] == "changes_results"


def test_replay_is_not_tried_beside_a_compiler_as_that_is_cuda_graphs():
    script = Script(ALL, product(replay=2, cuda_graphs=3), 0.01)
    result, _ = tune(script, seed=0)
    assert (result.speedups, reasons(result)["replay"]) == (
        ["cuda_graphs"],
        "cuda_graphs includes it, and is faster",
    )
    tried = [request.changes for one in script.log for request in one.requests]
    assert not any("replay" in changes and changes & {"compile", "cuda_graphs"} for changes in tried)


@pytest.mark.parametrize("from_steps", [0, 250])
def test_a_change_that_turns_itself_off_in_the_search_or_the_proof_is_not_kept(from_steps):
    script = Script(
        "workers attention replay", product(workers=1.5, attention=1.5, replay=1.5), 0.01, step_ms=90
    )
    script.turns_off = lambda steps: ["attention"] if steps > from_steps else []
    result, _ = tune(script, seed=0)
    assert (result.speedups, result.confirmed) == (["workers", "replay"], True)
    assert (outcomes(result)["attention"], reasons(result)["attention"]) == ("failed", "it was turned off")


def test_a_change_that_crashes_only_beside_another_says_what_it_was_tried_with():
    script = Script("bf16 compile", product(bf16=2), 0.01, fails=lambda changes: len(changes) == 2)
    result, _ = tune(script, seed=0)
    assert result.speedups == ["bf16"]
    assert [(row.name, row.reason) for row in result.tried if row.outcome == "failed"] == [
        ("compile", "on top of bf16: It broke.")
    ]


@pytest.mark.parametrize("budget_s", [5, 20, 60, 120, 300])
def test_any_budget_is_kept_and_only_what_was_proved_is_claimed(budget_s):
    result, spent_s = tune(Script(ALL, product(workers=2), 0.01, width=1), 0, budget_s)
    assert spent_s <= budget_s
    assert bool(result.speedups) == result.confirmed
    assert result.confirmed or budget_s < 120


def test_a_stop_gives_the_best_so_far_and_says_that_it_is_not_confirmed():
    result, _ = tune(Script(ALL, product(workers=2), 0.01), 0, stop_after_s=22)
    assert (result.speedups, result.confirmed, result.interval) == (["workers"], False, None)


def slow_to_compile():
    usable = "workers tf32 bf16 compile cuda_graphs"
    return Script(usable, launch_bound, 0.01, step_ms=70, start_s=17, compile_s=110, width=8, data_share=0)


def test_the_default_budget_holds_a_slow_compile_and_a_whole_proof():
    result, spent_s = tune(slow_to_compile(), 0, 600)
    assert (result.speedups, result.out_of_time) == (["bf16", "cuda_graphs"], False)
    assert spent_s <= 600 and result.steps_compared >= 300


def test_a_compile_that_the_budget_cuts_is_told_and_the_rest_is_proved():
    result, spent_s = tune(slow_to_compile(), 0, 200)
    assert "tf32" in result.speedups and result.confirmed and result.out_of_time and spent_s <= 200
    assert "it had not compiled after 1:0" in reasons(result)["cuda_graphs"]
    assert "A larger --budget may find more" in as_text(tuning.report(result, 200))


@pytest.mark.parametrize("budget_s", range(60, 130, 10))
def test_an_idle_change_that_a_short_budget_leaves_in_is_never_shown_as_tested(budget_s):
    script = Script(ALL, product(workers=2, bf16=1.5), 0.01, step_ms=60, width=8)
    result, _ = tune(script, 0, budget_s)
    assert {"workers", "bf16"} <= set(result.speedups)
    assert all("no time" in reasons(result)[name] for name in set(result.speedups) - {"workers", "bf16"})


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


@pytest.mark.parametrize(("runs", "is_left_to_the_proof"), [({0}, True), ({0, 1}, False)])
def test_a_loss_that_strays_in_the_search_and_in_no_baseline_is_never_kept(runs, is_left_to_the_proof):
    script = straying(runs)
    result, spent_s = tune(script, 0)
    assert outcomes(result)["bf16"] == "changes_results"
    assert any(one.purpose == "proving" for one in script.log) == is_left_to_the_proof
    for stop_after_s in range(5, int(spent_s), 10):
        assert tune(straying(runs), 0, stop_after_s=stop_after_s)[0].speedups == []


def test_one_that_strays_once_in_the_proof_is_blamed_only_against_more_baselines_and_is_never_kept():
    script = straying({2})
    assert outcomes(tune(script, 0)[0])["bf16"] == "changes_results"
    assert [bool(request.changes) for request in script.log[-1].requests] == [False] * 4
    hurried, _ = tune(straying({2}), 0, budget_s=90)
    assert (outcomes(hurried)["bf16"], hurried.speedups, hurried.out_of_time) == ("not_tried", [], True)
    assert "no time to see whether the baseline's strays" in reasons(hurried)["bf16"]


def test_a_budget_that_holds_only_some_of_those_baselines_blames_nothing():
    script = straying({2})
    result, _ = tune(script, 0, budget_s=200)
    assert 1 <= sum(one.purpose == "measuring the loss's noise" for one in script.log) < 3
    assert (outcomes(result)["bf16"], result.speedups, result.out_of_time) == ("not_tried", [], True)


def test_a_stop_after_a_loss_has_strayed_in_the_proof_keeps_nothing():
    _, spent_s = tune(straying({2}), 0)
    for stop_after_s in range(60, int(spent_s), 10):
        result, _ = tune(straying({2}), 0, stop_after_s=stop_after_s)
        assert (result.stopped, result.speedups) == (True, [])


def test_a_suspect_is_cleared_if_the_fault_comes_again_without_it():
    script = Script("workers bf16", product(workers=1.7, bf16=1.5), 0.01, diverging("workers", 250))
    found = outcomes(tune(script, seed=0)[0])
    assert (found["bf16"], found["workers"]) == ("not_tried", "changes_results")
