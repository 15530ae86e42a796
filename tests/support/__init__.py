"""Helpers for the tests."""

import pytest

# Or a failed assertion in one of these would not show its values.
pytest.register_assert_rewrite(
    "support.loops", "support.odd_losses", "support.reporting", "support.same_model", "support.work"
)
