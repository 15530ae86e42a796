"""The judging of single trials of `tune`, and of the commands that it is given."""

import numpy as np
import pytest

from gputui.analysis.tuning import loss_agreement, same_data, steady_state
from gputui.analysis.tuning.limit import limit_of
from gputui.analysis.tuning.measurement import Measurement, gain_of
from gputui.analysis.tuning.steady_state import TrialSteps
from gputui.protocol.trials import LargerBatch, LoaderReport, Pace, StepProfile
from gputui.report.text.terminal import as_text
from gputui.report.views import tuning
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


def loader(*epochs, complete=True, ready=()):
    return LoaderReport(1, 0, 0, list(ready), 0, [list(epoch) for epoch in epochs], [complete] * len(epochs))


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


def steps_of(step_ms, one_off=(), pauses=()):
    step_ms, indices = np.array(step_ms, float), np.arange(len(step_ms))
    step_ms[:6] = 5000  # The warm-up, and the wait for the turn.
    return TrialSteps(step_ms, np.isin(indices, one_off), np.isin(indices, pauses))


def times(*arguments, **options):
    return steady_state.times(steps_of(*arguments, **options), steady_state.FIRST_TIMED)


def test_evaluations_that_each_have_a_set_up_are_still_pauses_and_end_a_trial():
    pauses = [25, 50, 75]
    step_ms = [1010 if index in pauses else 10 for index in range(99)]
    steps = steps_of(step_ms, pauses, pauses)
    steady = steady_state.times(steps, 6)
    assert (steady.pause_ms, steady.most_pause_ms, steady.one_off_s) == (None, 40, 0)
    assert steady_state.is_enough(steps, 6, Pace(steady_s=0.1, most_s=99, pauses=1))


def test_weighing_is_no_part_of_the_start_up():
    step_ms = [10] * 10 + [2010] + [10] * 9 + [110] * 40 + [10] * 100
    steps = steps_of(step_ms, [10, *range(20, 60)])._replace(weighing=range(20, 60))
    assert steady_state.times(steps, 60).one_off_s == pytest.approx(2)


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("steps", [101, 140, 299])
def test_pauses_count_by_their_share_however_the_trial_ends(steps, is_marked):
    pauses = range(50, steps, 50)
    found = times(
        [510 if step in pauses else 10 for step in range(steps)], pauses=pauses if is_marked else ()
    )
    assert (found.usual_ms, found.pause_ms) == (10, 10)


def test_what_the_first_pause_or_a_capture_in_one_costs_does_not_count():
    step_ms = [{50: 3000, 100: 9000, 150: 510}.get(step, 10) for step in range(160)]
    assert times(step_ms, one_off=[100], pauses=[50, 100, 150]).pause_ms == 10
    assert times(step_ms[:120], one_off=[50, 100], pauses=[50, 100]).pause_ms is None


def test_a_pause_that_never_comes_again_is_no_part_of_a_step():
    assert times([2000 if step == 10 else 10 for step in range(200)], pauses=[10]).pause_ms == 0


@pytest.mark.parametrize("slow_steps", [20, 100, 190])
def test_a_slow_start_is_not_taken_for_the_steady_state(slow_steps):
    found = times([30] * slow_steps + [10] * (300 - slow_steps))
    assert found.usual_ms == 10 and slow_steps <= found.slow_steps < slow_steps + 30


def test_setting_up_counts_as_start_up_and_a_trial_goes_on_until_it_is_over():
    captures = [10, 14, 20]
    step_ms = [2100 if step in captures else 100 for step in range(80)]
    assert times(step_ms, one_off=captures)[::5] == (100, 6)
    pace = Pace(steady_s=1, most_s=99)
    enough = [steady_state.is_enough(steps_of(step_ms[:count], captures), 6, pace) for count in (22, 30, 40)]
    assert enough == [False, False, True]


@pytest.mark.parametrize(("step_ms", "steps"), [(2, 1770), (1500, 10)])
def test_a_trial_is_sized_by_time(step_ms, steps):
    def is_enough(count):
        return steady_state.is_enough(steps_of([step_ms] * count), 6, Pace(steady_s=3, most_s=99))

    assert is_enough(steps) and not is_enough(int(0.95 * steps))


def test_batches_that_were_made_during_the_wait_are_no_gain():
    ready = [(step, max(50 - step // 2, 0)) for step in range(100)]
    share = steady_state.share_made_in_time(loader([0], ready=ready), np.arange(20, 100))
    assert share == pytest.approx(0.5, rel=0.05)


def test_an_evaluation_that_only_the_faster_side_has_reached_counts_for_both():
    baseline = Measurement(changes=frozenset(), usual_ms=100, losses=np.ones(150))
    tuned = Measurement(changes=frozenset({"replay"}), usual_ms=10, pause_ms=20, first_pause=400)
    assert gain_of(tuned, over=baseline) == 4


def test_the_limit_adds_up_and_names_what_only_the_script_can_change():
    profile = StepProfile(60, {"optimizer": 10}, ["/home/me/train.py:41"])
    figures = {"usual_ms": 100, "pause_ms": 25, "data_ms": 20, "profile": profile}
    limit = limit_of(Measurement(changes=frozenset(), larger_batch=LargerBatch(2, 4, 4, 0.8, 44), **figures))
    assert (limit.step_ms, limit.gpu_ms, limit.data_ms, limit.host_ms, limit.pause_ms) == (
        125,
        60,
        20,
        20,
        25,
    )
    gains = {change.kind: round(change.speedup, 2) for change in limit.changes}
    assert gains == {"micro_batch": 1.25, "pauses": 1.11, "data": 1.19, "syncs": 1.19}
    shown = as_text(tuning.what_is_left(limit, 200))
    assert "The GPU works for 60.0 ms of a step, 48%" in shown and "as at train.py:41" in shown
    assert "about  1.25×  Make a step one pass of 8 rows in place of 4 of 2, in about 44 GB" in shown
