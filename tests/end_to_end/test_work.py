"""Tokens, samples, FLOPs and parameters of scripts."""

import pytest

from support import work


@pytest.fixture(scope="module")
def bare():
    return work.run_bare("cpu", work.LOOPS)


@pytest.mark.parametrize("name", work.LOOPS)
def test_a_loop_is_counted_right_and_runs_as_it_does_bare(name, bare):
    work.assert_counted_right("cpu", name, bare[name])


@pytest.mark.parametrize("name", list(work.PROFILED))
def test_a_profile_is_grouped_by_kind_and_by_module(name):
    work.assert_profile_is_grouped("cpu", name)
