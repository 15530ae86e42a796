"""Uneven turns, a loss that the script scales, and gradients that die."""

import pytest

from support import odd_losses

pytestmark = pytest.mark.forks("gputui", "torch")


@pytest.mark.parametrize("loop", odd_losses.STEADY_LOSSES)
def test_a_steady_loss_is_shown_steady_and_fails_its_limit(loop):
    odd_losses.assert_a_steady_loss_is_shown_steady_and_fails_its_limit(loop, "cpu")


@pytest.mark.parametrize("loop", odd_losses.LEARNING)
def test_learning_tells_dead_gradients_from_sparse_ones(loop):
    odd_losses.assert_learning_tells_dead_gradients_from_sparse_ones(loop, "cpu")
