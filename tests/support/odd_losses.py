"""What the loops of scripts/odd_losses.py must give, on any device."""

import pytest

from support.commands import findings_of, script, series_of, statuses, verdict_of

STEADY_LOSSES = {
    "wgan": 1,
    "wgan_with_the_critic_first": 1,
    "sac": 1,
    "scaling_its_loss": 3,
    "accumulating_beside_another": 2,
    "printing_only_its_validation": 3,
}
LEARNING = {"dying": "fail", "pausing": "pass"}


def assert_a_steady_loss_is_shown_steady_and_fails_its_limit(loop, device):
    verdict = verdict_of(
        "run", "--set", "checks.max_loss_ratio=0.5", *script("odd_losses", loop, device), code=1
    )
    series = series_of(verdict)
    assert (verdict["metrics"]["steps"], statuses(verdict)["loss"]) == (100, "fail")
    assert "loss_spike" not in findings_of(verdict)
    assert series["loss"] == pytest.approx([STEADY_LOSSES[loop]] * 100, abs=0.01)
    if loop.startswith(("wgan", "sac")):
        assert {round(loss) for loss in series["loss_2"]} == {20}


def assert_learning_tells_dead_gradients_from_sparse_ones(loop, device):
    assert statuses(verdict_of("run", *script("odd_losses", loop, device)))["learning"] == LEARNING[loop]
