"""Thousands of simulated sweeps: how often noise is called a difference, and a difference missed."""

import random

import pytest

from gputui.analysis.compare import statistics


def outcomes(noise, factor, repeats):
    rng = random.Random(0)
    draw = lambda scale: [scale * noise(rng) for _ in range(repeats)]  # noqa: E731
    return [statistics.ratio(draw(1), draw(factor)).outcome for _ in range(4000)]


NOISES = {
    "launch-bound": lambda rng: 1 / rng.uniform(1.02, 1.20),
    "launch-bound, with tails": lambda rng: rng.lognormvariate(0, 0.06),
    "gpu-bound": lambda rng: rng.uniform(0.995, 1.005),
}


@pytest.mark.parametrize("noise", NOISES)
def test_identical_runs_are_rarely_called_different_and_30_percent_is_found(noise):
    for repeats in (2, 3, 5):
        assert outcomes(NOISES[noise], 1, repeats).count("unclear") >= 0.95 * 4000
    assert outcomes(NOISES[noise], 1.3, 5).count("faster") >= 0.95 * 4000
    assert outcomes(NOISES[noise], 1 / 1.3, 5).count("slower") >= 0.95 * 4000
