"""The loss that is shown is one that the script has, and gradients that die for good fail a run."""

import numpy as np
import pytest

from gputui.analysis.judge import judge
from support.recordings import check_statuses, command, steps, written

STEPS = 400
COUNTS = np.arange(1, STEPS + 1)
EVERY = COUNTS[9::10]


def curve(noise, seed=0):
    return (0.05 + 3 * np.exp(-COUNTS / 80)) * np.random.default_rng(seed).lognormal(0, noise, STEPS)


def logged(name, at, values):
    points = [[int(step), round(float(value), 4)] for step, value in zip(at, values, strict=True)]
    return {"type": "logged", "by": "printed", "values": {name: points}}


def verdict_on(losses, *records, **series):
    return judge(written(command(), steps(loss=list(map(float, losses)), **series), *records))


def moving_average(losses):
    averages = [0.0]
    for loss in losses:
        averages.append(0.98 * averages[-1] + 0.02 * loss)
    return np.array(averages[1:])


WAYS_TO_REPORT = {
    "one step": lambda losses: losses[9::10],
    "the step before": lambda losses: losses[8::10],
    "the mean since the last line": lambda losses: losses.reshape(-1, 10).mean(1),
    "the sum since the last line": lambda losses: losses.reshape(-1, 10).sum(1),
    "the sum over samples": lambda losses: 32 * losses.reshape(-1, 10).sum(1),
    "the sum so far": lambda losses: losses.cumsum()[9::10],
    "the epoch's sum so far": lambda losses: losses.reshape(4, -1).cumsum(1).ravel()[9::10] / 100,
    "the mean so far": lambda losses: (losses.cumsum() / COUNTS)[9::10],
    "the mean of the epoch": lambda losses: (losses.reshape(4, -1).cumsum(1) / COUNTS[:100]).ravel()[9::10],
    "a moving average": lambda losses: moving_average(losses)[9::10],
    "one of four batches": lambda losses: losses[9::10] * np.random.default_rng(9).lognormal(0, 0.1, 40),
}


@pytest.mark.parametrize("noise", [0, 0.05, 0.5])
@pytest.mark.parametrize("way", WAYS_TO_REPORT)
def test_the_probes_loss_stays_however_the_script_averages_it(way, noise):
    for seed in range(5):
        losses = curve(noise, seed)
        verdict = verdict_on(losses, logged("loss", EVERY, WAYS_TO_REPORT[way](losses)))
        assert (verdict.metrics.final_loss, verdict.notices) == (losses[-1], [])


@pytest.mark.parametrize("noise", [0, 0.05, 0.5])
@pytest.mark.parametrize("way", ["one step", "the mean since the last line"])
@pytest.mark.parametrize(("factor", "offset"), [(0.5, 0), (4, 0), (1.2, 0), (1, 5)])
def test_the_scripts_loss_is_shown_where_the_two_lastingly_differ(way, noise, factor, offset):
    own = curve(noise)
    reported = WAYS_TO_REPORT[way](own)
    verdict = verdict_on(own / factor + offset, logged("train_loss", EVERY, reported))
    ends = (reported if offset else own)[[0, -1]]
    assert (verdict.metrics.initial_loss, verdict.metrics.final_loss) == pytest.approx(ends, rel=2e-3)
    assert "differs from what it backpropagates" in verdict.notices[0]


def test_a_part_of_the_loss_or_that_of_one_phase_replaces_nothing():
    losses = curve(0.05)
    for record in (logged("kl_loss", EVERY, losses[9::10] / 9), logged("loss", EVERY[:5], np.full(5, 99))):
        assert verdict_on(losses, record).metrics.final_loss == losses[-1]


@pytest.mark.parametrize(("factor", "offset"), [(0.25, 0), (1, -0.04)])
def test_steps_after_the_scripts_last_line_are_checked(factor, offset):
    losses = np.where(COUNTS > 300, 1000, curve(0))
    verdict = verdict_on(losses, logged("loss", EVERY[:30], losses[9:300:10] * factor + offset))
    assert verdict.metrics.final_loss == pytest.approx(1000 * factor, rel=1e-3)


def learning(dead_steps, longest_pause=0):
    return {
        "type": "learning",
        "process": 1,
        "changed": True,
        "dead_steps": dead_steps,
        "longest_pause": longest_pause,
    }


def until(step, values, then=0.0):
    return np.where(step >= COUNTS, values, then)


AROUND_ZERO = np.random.default_rng(0).normal(0, 0.02, STEPS)
HINGE = np.where(np.random.default_rng(0).random(STEPS) > COUNTS / 200, 0.1, 0)


@pytest.mark.parametrize(
    ("losses", "records", "status"),
    [
        (until(5, AROUND_ZERO), [learning(395), logged("reward", EVERY, [0.1] + [0] * 39)], "fail"),
        (until(5, AROUND_ZERO), [learning(395)], "fail"),
        (until(200, curve(0.05)), [learning(200)], "fail"),  # All labels are masked from then on.
        (until(200, curve(0.05), then=2.3), [learning(200)], "fail"),  # All units are dead.
        (
            until(200, AROUND_ZERO),
            [learning(200), logged("reward", EVERY, np.minimum(EVERY / 200, 1))],
            "pass",
        ),
        (until(5, AROUND_ZERO), [learning(395), logged("reward", EVERY, [1] * 40)], "pass"),
        (HINGE, [learning(200)], "pass"),
        (np.maximum(1 - COUNTS / 200, 0), [learning(200)], "pass"),
        (np.where(COUNTS % 90 == 0, 0.3, 0), [learning(40, longest_pause=89)], "pass"),  # A sparse reward.
        (until(390, AROUND_ZERO), [learning(10)], "pass"),
    ],
)
def test_gradients_that_die_fail_unless_nothing_is_left_to_learn(losses, records, status):
    assert check_statuses(verdict_on(losses, *records))["learning"] == status


@pytest.mark.parametrize(("norms", "status"), [(until(50, 1.5), "fail"), (until(50, 0.0, then=1.5), "pass")])
def test_so_does_a_printed_norm(norms, status):
    verdict = verdict_on(norms * AROUND_ZERO, grad_norm=norms.tolist(), from_log=True)
    assert check_statuses(verdict)["learning"] == status
