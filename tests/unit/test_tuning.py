"""The search of `tune` on simulated trials, and the judging of single ones."""

from collections import Counter

import numpy as np
import pytest

from gputui.analysis.tuning import agreement, same_data, steady
from gputui.errors import UsageError
from gputui.protocol.speedups import SpeedUp
from gputui.protocol.trials import LoaderReport, Pace, TrialReport
from gputui.trials.tune.guardable import check_guardable
from support.simulation import Script, outcomes, product, rough_losses, smooth_losses, tune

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


@pytest.mark.parametrize(("noise", "losses"), [(0.02, smooth_losses), (0.15, rough_losses)])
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
        ("fused_optimizer", "It broke.")
    ]


@pytest.mark.parametrize("budget_s", [5, 20, 60, 120, 300])
def test_any_budget_is_kept_and_only_what_was_proved_is_claimed(budget_s):
    result, spent_s = tune(Script(ALL, product(workers=2), 0.01, width=1), 0, budget_s)
    assert spent_s <= budget_s
    assert bool(result.speedups) == result.confirmed
    assert result.confirmed or budget_s < 120


def test_a_stop_gives_the_best_so_far_and_says_that_it_is_not_confirmed():
    result, _ = tune(Script(ALL, product(workers=2), 0.01), 0, stop_after_s=8)
    assert (result.speedups, result.confirmed, result.interval) == (["workers"], False, None)


def disagreement(change, losses=smooth_losses):
    random = np.random.default_rng(0)
    runs = [losses(random, 300, ()) for _ in range(8)]
    return agreement.disagreement(runs[:4], [change(run) for run in runs[4:]], screening=False)


def test_losses_are_held_to_the_scripts_own_noise():
    assert disagreement(lambda run: run) is None
    assert "over steps 1 to 50" in disagreement(lambda run: 1.25 * run)
    assert "over steps 1 to 50" in disagreement(lambda run: 0.75 * run)
    assert disagreement(lambda run: 1.25 * run, rough_losses) is None
    assert disagreement(lambda run: np.append(run[:-1], np.nan)) == "the loss is nan at step 300"


def test_a_floor_under_a_loss_that_falls_towards_zero_is_seen():
    def vanishing(random, steps, changes):
        return np.exp(-np.arange(steps) / 20 + random.normal(0, 0.1, steps))

    assert "steps 151 to 200" in disagreement(lambda run: run + 1e-4, vanishing)


def test_losses_around_zero_can_be_compared():
    def signed(random, steps, changes):
        return random.normal(0, 1, steps)

    assert disagreement(lambda run: run, signed) is None
    assert disagreement(lambda run: run + 2, signed)


def loader(*epochs, complete=True, first_steps=(), workers=0, ready=()):
    epochs = [list(epoch) for epoch in epochs]
    return LoaderReport(
        epochs, [complete] * len(epochs), list(first_steps), workers, 2 * workers, list(ready), 0
    )


@pytest.mark.parametrize(
    ("trial", "words"),
    [
        (loader(reversed(range(100))), None),
        (loader(range(60), complete=False), None),
        (loader(range(90)), "an epoch has 90 samples, against 100"),
        (loader(range(150), complete=False), "over 100 samples"),
        (loader([*range(30)] * 2, complete=False), "30 of 60 samples are repeats, against 0"),
        (loader(range(1, 101)), "lacks 1 of the baseline's 100"),
    ],
)
def test_a_sample_that_is_lost_or_repeated_is_seen(trial, words):
    found = same_data.difference([[loader(range(100))]] * 2, [trial])
    assert found is None if words is None else words in found


def test_augmented_samples_may_differ():
    baselines = [[loader(range(100))], [loader(range(100, 200))]]
    assert same_data.difference(baselines, [loader(range(200, 300))]) is None


def times(step_ms, loaders=(), compiling=(), steps=60):
    step_ms = np.array(step_ms, float)
    step_ms[:6] = 5000  # The warm-up, and the wait for the turn.
    return steady.times(
        step_ms, TrialReport(2.0, True, list(compiling), {}, "", list(loaders)), Pace(steps, 0, 9)
    )


@pytest.mark.parametrize("steps", [32, 61, 75, 300])
def test_short_epochs_are_timed_whole_however_the_trial_ends(steps):
    step_ms = [170 if step % 16 == 0 else 10 for step in range(steps)]
    assert times(step_ms, [loader([0], first_steps=range(0, steps, 16))]).step_ms == 20


def test_an_epochs_end_that_only_a_faster_trial_reaches_is_left_out():
    step_ms = [900 if step == 150 else 10 for step in range(200)]
    assert times(step_ms, [loader([0], first_steps=[0, 150])]).step_ms == 10


def test_a_short_step_is_timed_after_its_samples_have_been_noted():
    step_ms = np.array([3.0] * 300 + [2.0] * 500)
    report = TrialReport(0, False, [], {}, "", [loader([0])], steps_before_the_tail=300)
    assert steady.times(step_ms, report, Pace(300, 0, 9)).step_ms == 2


def test_compiling_again_counts_as_start_up():
    assert times([3010 if step == 40 else 10 for step in range(60)], compiling=[41])[:2] == (10, 2 - 0.05 + 3)


def test_batches_that_were_made_during_the_wait_are_no_gain():
    ready = [(step, max(50 - step // 2, 0)) for step in range(100)]
    assert times([10] * 100, [loader([0], workers=1, ready=ready)]).step_ms == pytest.approx(20, rel=0.05)


@pytest.mark.parametrize(
    "command", ["python -I a.py", "/bin/python3.11 -u -sE a.py", "env PYTHONPATH=. python a.py"]
)
def test_a_command_that_shuts_the_guard_out_is_refused(command):
    with pytest.raises(UsageError, match="cannot be kept from your files"):
        check_guardable(command.split())
    check_guardable(["sh", "-c", "PYTHONPATH=.:$PYTHONPATH python a.py -I"])
    check_guardable(["python", "-u", "a.py", "-E"])


def test_so_is_a_shell_script_that_replaces_the_path(tmp_path):
    (tmp_path / "run.sh").write_text(
        "# PYTHONPATH=old\nexport PYTHONPATH=$(pwd):${PYTHONPATH}\npython a.py\n"
    )
    check_guardable(["bash", "run.sh"])
    (tmp_path / "run.sh").write_text("export PYTHONPATH=$(pwd)\npython a.py\n")
    with pytest.raises(UsageError, match=r"run\.sh replaces PYTHONPATH"):
        check_guardable(["bash", "run.sh"])


def test_a_suspect_is_cleared_if_the_fault_comes_again_without_it():
    script = Script("workers bf16", product(workers=1.7, bf16=1.5), 0.01, diverging("workers", 250))
    found = outcomes(tune(script, seed=0)[0])
    assert (found["bf16"], found["workers"]) == ("not_tried", "changes_results")
