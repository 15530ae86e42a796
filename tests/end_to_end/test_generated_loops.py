"""Seeded loops of every shape: watching changes no bit, and a NaN never passes."""

import os

import pytest

from support.generated import (
    assert_every_nan_is_seen,
    assert_healthy_loops_pass_with_their_own_losses,
    watch_generated,
)

SEEDS = range(int(os.environ.get("GENERATED_LOOP_SEEDS", 60)))


def test_healthy_loops_pass_with_their_own_losses_and_the_same_weights():
    assert_healthy_loops_pass_with_their_own_losses("cpu", SEEDS)


def test_the_nan_of_every_loop_is_seen():
    assert_every_nan_is_seen("cpu", SEEDS)


@pytest.mark.parametrize("seed", SEEDS[:3])
@pytest.mark.forks("gputui", "torch")
def test_a_loop_with_a_nan_fails_by_itself(seed):
    verdict, _, _ = watch_generated("cpu", "nan", [seed])
    assert (verdict["status"], verdict["cause"]["kind"]) == ("failed", "nan")
