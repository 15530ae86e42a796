"""Tokens, samples, FLOPs and parameters of scripts."""

import pytest

from support import work


@pytest.fixture(scope="module")
def bare():
    return work.run_bare("cpu", work.LOOPS)


@pytest.mark.parametrize("name", work.LOOPS)
def test_a_loop_is_counted_right_and_runs_as_it_does_bare(name, bare):
    work.assert_counted_right("cpu", name, bare[name])
