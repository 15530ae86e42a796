"""Charts, numbers and text."""

import math
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gputui import units
from gputui.data.series import Series
from gputui.report.charts import axes, chart
from gputui.report.panels import machine
from gputui.report.panels.panel import View
from gputui.report.text import lines
from gputui.runs.output import Output
from gputui.runs.run import Run
from support.recordings import recording

seeded = settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))


def series_of(values):
    series = Series()
    series.extend(list(range(1, len(values) + 1)), list(values))
    return series


def drawn(values, columns=60, rows=12, smooth=False, **options):
    curve = chart.Curve(*chart.points(series_of(values), smooth=smooth), "s1")
    return chart.draw(chart.Chart(curves=[curve], x_range=(0, len(values)), **options), columns, rows)


@seeded
@given(
    st.lists(st.floats() | st.sampled_from([0, 1, 1e308, -1e308, 5e-324]), max_size=40),
    st.integers(0, 90),
    st.integers(0, 30),
    st.booleans(),
    st.booleans(),
    st.none() | st.floats(allow_nan=False),
)
@pytest.mark.filterwarnings("error")
def test_any_series_draws_at_any_size(values, columns, rows, log, smooth, limit):
    picture = drawn(values, columns, rows, smooth, log=log, cursor=1, limit=limit and (limit, "limit"))
    assert len(picture) == rows
    assert all(lines.width(line) <= columns for line in picture)


@pytest.mark.parametrize(
    ("low", "high"), [(0, 17.5), (0.33, 12.27), (0, 100), (2.013, 2.051), (-3, 4e4), (0, 3e-6)]
)
@pytest.mark.parametrize("rows", [4, 7, 20])
def test_ticks_are_round_evenly_spaced_and_in_the_middle_of_their_rows(low, high, rows):
    axis = axes.vertical(low, high, rows)
    values = np.array([value for value, _ in axis.ticks])
    assert axis.low <= low < high <= axis.high
    assert f"{values[1] - values[0]:.3e}"[:5] in ("1.000", "2.000", "5.000")
    assert axis.scale(values) * rows % 1 == pytest.approx(0.5)
    assert [float(label.replace("k", "e3")) for _, label in axis.ticks] == pytest.approx(values)


def test_a_value_is_drawn_on_the_row_of_its_tick():
    rows = [lines.unstyled(line) for line in drawn([40] * 10, include=(0, 100), rows=13)]
    assert [row.split("┤")[0].strip() for row in rows if re.search("[⠁-⣿]", row)] == ["40"]


def test_one_spike_and_one_nan_in_a_million_steps_both_show():
    values = np.ones(1_000_000)
    values[333_333], values[777_777] = 50, math.nan
    assert len(series_of(values).outline()[0]) < 4000
    picture = [lines.unstyled(line) for line in drawn(values)]
    assert any(label in "".join(picture) for label in ("50┤", "40┤"))
    assert picture[0].index("×") == pytest.approx(4 + 56 * 0.778, abs=1)


def test_smoothing_removes_noise_and_keeps_the_ends():
    values = 5 + np.random.default_rng(0).normal(size=800)
    _, smooth = chart.points(series_of(values), smooth=True)
    assert smooth[30:-30].std() < 0.25
    assert (smooth[0], smooth[-1]) == pytest.approx((values[0], values[-1]))


@seeded
@given(st.lists(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 9)), max_size=6), max_size=6))
def test_a_series_is_its_points_in_order_however_they_came(batches):
    series, expected = Series(), {}
    for batch in batches:
        series.extend([x for x, _ in batch], [y for _, y in batch])
        expected |= dict(batch)
        assert list(zip(series.x, series.y, strict=True)) == sorted(expected.items())
    assert [series.exactly_at(x) for x in range(32)] == [expected.get(x) for x in range(32)]


@seeded
@given(st.text(max_size=80), st.integers(2, 30))
def test_wrapping_loses_no_word_and_keeps_the_width(words, cells):
    line = lines.text(words)
    wrapped = lines.wrap(line, cells)
    assert all(lines.width(row) <= cells for row in wrapped)
    assert "".join("".join(map(lines.unstyled, wrapped)).split()) == "".join(lines.unstyled(line).split())


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "–"),
        (0, "0"),
        (9.996, "10.0"),
        (1234.5, "1,234"),
        (1e-5, "1.00e-5"),
        (math.nan, "nan"),
        (1e308, "1.00e308"),
    ],
)
def test_numbers(value, text):
    assert units.number(value) == text


def test_a_tiny_percentage_has_no_exponent():
    assert [units.quantity(pct, "%") for pct in (0, 2.8e-7, 0.427)] == ["0%", "<0.001%", "0.427%"]


def test_output_is_shown_as_plain_text(tmp_path):
    path = tmp_path / "output.log"
    path.write_bytes(b"\x1b[31m[rank0]\x1b[0m [/b]\r\n10%\r99%\n\x1b]0;title\x07\x00\xff caf\xc3")
    output = Output(path)
    output.refresh()
    with path.open("ab") as file:
        file.write(b"\xa9")
    output.refresh()
    assert output.lines == ["[rank0] [/b]", "99%", "\ufffd café"]


def test_a_flat_line_has_nothing_under_it():
    run = Run(recording("gpu-check"))
    vram = machine.memory(run, run.verdict().metrics, View()).chart
    rows = [lines.unstyled(line) for line in chart.draw(vram, 40, 16)]
    assert sum(bool(re.search("[⠁-⣿]", row)) for row in rows) <= len(vram.curves)


@pytest.mark.parametrize(
    ("words", "cells", "shown"),
    [
        ("loss 4.91 at last", 9, "loss …"),
        ("loss 4.91 at last", 10, "loss 4.91…"),
        ("lr 1.5e-4", 7, "lr …"),
        ("rate 12.5k a second", 10, "rate …"),
        ("run-20240101", 8, "run-202…"),
    ],
)
def test_a_line_is_never_cut_inside_a_number(words, cells, shown):
    assert lines.unstyled(lines.fit(lines.text(words), cells)) == shown


@pytest.mark.parametrize(
    ("value", "cells"), [("loss", 4), ("損失", 4), ("e\u0301", 1), ("a\u200bb", 2), ("\u0e01\u0e34", 1)]
)
def test_a_line_is_as_wide_as_a_terminal_draws_it(value, cells):
    assert lines.width(lines.text(value)) == cells


def test_a_word_with_no_width_is_wrapped_past():
    wrapped = lines.wrap(lines.text("\u0301 " + "x" * 12), 8)
    assert list(map(lines.unstyled, wrapped)) == ["\u0301", "x" * 8, "x" * 4]
