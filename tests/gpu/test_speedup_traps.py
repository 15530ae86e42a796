"""Trainings that are mixed from traps end as they do bare, whether a speed-up copes or turns itself off."""

import os

import pytest

pytestmark = pytest.mark.gpu

SEEDS = range(int(os.environ.get("SPEEDUP_TRAP_SEEDS", 48)))


def test_a_training_full_of_traps_ends_as_it_does_bare_and_most_are_replayed():
    from support.traps.seeds import names_for, try_seeds

    reports = list(try_seeds(SEEDS, "cuda"))
    if failed := [str(report) for report in reports if report.problems]:
        pytest.fail("\n".join([f"{len(failed)} of {len(reports)} seeds failed.", *failed]), pytrace=False)

    # `auto` may find that replay gains nothing, or still be timing it. A check replays a graph too, so a few
    # replays do not show that training used any.
    asked = [report for report in reports if names_for(report.seed)]
    idle = [str(report) for report in asked if report.replays < 10]
    assert len(idle) < len(asked) / 2, "\n".join(["Too few seeds were replayed.", *idle])
