"""What a run's records say about the training that the probe did not see, and about its cards."""

import numpy as np
import pytest
from msgspec.structs import replace

from gputui import events
from gputui.analysis.judge import judge
from gputui.config.run_config import Checks
from gputui.data.series import Series
from gputui.recorder.stopping.stalls import StallDetector
from gputui.report.text.terminal import as_text
from gputui.report.views import ranks
from gputui.runs.run import Run
from support.recordings import recording


def account(**fields):
    return events.Account(**{"t": 1, "process": 7, "began": 0, "complete": True} | fields)


@pytest.mark.parametrize(
    ("accounts", "words"),
    [
        ([account(), account(complete=False)], "process 7 ended before it had sent all its losses"),
        ([account(unread_passes=2)], "could not be read in 2 of its backward passes"),
        ([account(blind_updates=1)], "steps whose loss was not seen"),
        ([account(complete=False), account(attempt=1, complete=False)], "ended before"),
        ([account(complete=False), account(attempt=1)], "finite losses"),
    ],
)
def test_a_pass_needs_every_account_of_the_last_attempt_closed_and_balanced(accounts, words):
    run = Run(recording("script-healthy"))
    run.accounts = accounts
    verdict = judge(run)
    assert words in verdict.headline
    assert verdict.status == ("passed" if words == "finite losses" else "unchecked")


def test_a_record_of_steps_that_is_missing_bars_a_pass():
    def is_kept(record):
        return not (record["type"] == "steps" and 10 in record["step"] and "loss" in record["series"])

    verdict = judge(Run(recording("script-healthy", is_kept)))
    assert (verdict.status, "the records lack" in verdict.headline) == ("unchecked", True)


def test_a_process_that_uses_two_cards_gets_the_energy_and_a_row_of_each():
    run = Run(recording("script-healthy"))
    one_card_j, (card,) = judge(run).metrics.energy_j, run.used_cards
    run.apply(replace(card.info, index=5, uuid="GPU-other"))
    run.cards[0, 5].series = card.series
    assert judge(run).metrics.energy_j == one_card_j
    run.apply(events.FactsRecord(t=0, other_cards=["GPU-other"]))
    assert judge(run).metrics.energy_j == pytest.approx(2 * one_card_j)
    rows = as_text(ranks.rows(run, 100)).splitlines()
    assert [row.split()[0] for row in rows] == ["GPU", str(card.info.index), "5"]


def test_a_stall_is_measured_on_the_clock_that_stops_with_the_machine():
    awake_s = 0
    watch = StallDetector(Checks(max_stall_s=10), 0, lambda: awake_s)
    watch.stepped(1)
    assert watch.poll() is None
    awake_s = 11
    assert watch.poll().fatal


def test_values_that_come_again_for_recent_steps_sort_only_those_steps(monkeypatch):
    sorted_sizes, lexsort = [], np.lexsort
    monkeypatch.setattr(np, "lexsort", lambda keys: sorted_sizes.append(len(keys[0])) or lexsort(keys))
    series = Series()
    for start in range(1, 60_000, 1_000):
        steps = list(range(start, start + 1_001))
        series.extend(steps, [np.nan if step == 3_001 and start < 3_001 else float(step) for step in steps])
        series.outline()
    assert max(sorted_sizes) < 1_100
    expected = np.arange(1.0, 60_002)
    assert np.array_equal(series.x, expected)
    expected[3_000] = np.nan
    assert np.array_equal(series.y, expected, equal_nan=True)
    assert series.first_non_finite()[0] == 3_001
    fresh = Series.unpacked(*series.packed())
    for kept, made in zip(series.means(), fresh.means(), strict=True):
        assert np.array_equal(kept, made, equal_nan=True)
