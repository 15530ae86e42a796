"""The judging of single trials of `tune`, and of the commands that it is given."""

import numpy as np
import pytest

from gputui.analysis.tuning import loss_agreement, same_data, steady_state
from gputui.protocol.trials import LoaderReport, Pace, TrialReport
from support.simulation import (
    rough_losses,
    smooth_losses,
)


def disagreement(change, losses=smooth_losses):
    random = np.random.default_rng(0)
    runs = [losses(random, 300, ()) for _ in range(8)]
    found = loss_agreement.disagreement(runs[:4], [change(run) for run in runs[4:]], screening=False)
    return found and found.message


def test_losses_are_held_to_the_scripts_own_noise():
    assert disagreement(lambda run: run) is None
    assert "over steps 1 to 50" in disagreement(lambda run: 1.25 * run)
    assert "over steps 1 to 50" in disagreement(lambda run: 0.75 * run)
    assert disagreement(lambda run: 1.25 * run, rough_losses) is None
    assert disagreement(lambda run: np.append(run[:-1], np.nan)) == "the loss is nan at step 300"


def test_a_run_that_runs_away_is_no_chance_however_noisy_the_baseline_is_elsewhere():
    random = np.random.default_rng(0)
    runs = [smooth_losses(random, 300, ()) for _ in range(8)]
    for run in runs:
        run[100:150] *= 10 ** random.uniform(-6, 0)
    assert loss_agreement.disagreement(runs[:4], runs[4:], screening=False) is None
    runs[-1][250:] = 100
    assert loss_agreement.disagreement(runs[:4], runs[4:], screening=False).may_be_chance is False


def test_a_noisy_start_does_not_excuse_one_run_whose_loss_rises_late():
    random = np.random.default_rng(0)
    runs = [
        np.where(np.arange(300) < end, 2.3, 0.5) * random.normal(1, 0.05, 300) for end in range(15, 55, 5)
    ]
    assert loss_agreement.disagreement(runs[::2], runs[1::2], screening=False) is None
    runs[-1][200:] *= 1.5
    assert "steps 201 to 250" in loss_agreement.disagreement(runs[::2], runs[1::2], screening=False).message


def test_one_run_may_leave_a_plateau_early_but_not_all_and_none_for_a_level_of_its_own():
    random = np.random.default_rng(0)

    def leaving(at, steps=300, level=0.35):
        return np.where(np.arange(steps) < at, 0.7, level) * random.normal(1, 0.03, steps)

    baselines = [leaving(at) for at in (103, 105, 108)]
    assert loss_agreement.disagreement(baselines, [leaving(85, steps=101)], screening=True) is None
    assert loss_agreement.disagreement(baselines, [leaving(85, steps=101, level=0.1)], screening=True)
    assert loss_agreement.disagreement(baselines, [leaving(40) for _ in range(3)], screening=False)
    assert loss_agreement.disagreement(baselines, [leaving(300)], screening=True)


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
    return steady_state.times(
        step_ms, TrialReport(2.0, True, list(compiling), {}, list(loaders)), Pace(steps, 0, 9)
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
    report = TrialReport(0, False, [], {}, [loader([0])], steps_before_the_tail=300)
    assert steady_state.times(step_ms, report, Pace(300, 0, 9)).step_ms == 2


def test_compiling_again_counts_as_start_up():
    assert times([3010 if step == 40 else 10 for step in range(60)], compiling=[41])[:2] == (10, 2 - 0.05 + 3)


def test_batches_that_were_made_during_the_wait_are_no_gain():
    ready = [(step, max(50 - step // 2, 0)) for step in range(100)]
    assert times([10] * 100, [loader([0], workers=1, ready=ready)]).step_ms == pytest.approx(20, rel=0.05)
