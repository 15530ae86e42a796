"""What the screens show on the smallest terminal that they are made for."""

import re

import pytest
from textual.binding import Binding

from gputui.analysis.verdict import Verdict
from gputui.runs.run import Run
from gputui.tui import keys
from gputui.tui.app import GpuTui
from gputui.tui.screens.runs import RunsScreen
from support.recordings import live, recording, rewriting
from support.screens import sees, shown, until

SMALLEST = (80, 24)
BRAILLE = "[⠁-⣿]"


def footer_of(app):
    return shown(app).splitlines()[-1]


async def footer_with(pilot, words):
    return await until(pilot, lambda: words in (footer := footer_of(pilot.app)) and footer)


@pytest.mark.parametrize(
    ("opened", "way", "first"),
    [
        (None, [], "⏎ start"),
        (None, ["r"], "⏎ open"),
        (None, ["r", "space", "space", "c"], "k rank  b baseline  r repeat  p operators"),
        (lambda: recording("qwen-smoke"), [], "r again"),
        (lambda: recording("qwen-eager"), [], "a try it"),
        (lambda: recording("script-syncs"), [], "a tune"),
        (lambda: recording("qwen-smoke"), ["v"], "v verdict"),
        (lambda: recording("profiled"), ["p"], "tab view"),
        (lambda: live("script-logged"), [], "s stop  d detach"),
        (lambda: live("profiled"), ["p"], "tab view"),
    ],
)
async def test_a_footer_fits_in_80_columns(opened, way, first):
    for name in ("script-healthy", "script-syncs"):
        recording(name)
    folder = opened and opened()
    async with GpuTui(folder).run_test(size=SMALLEST) as pilot:
        await sees(pilot, "Latest runs" if not folder else "detach" if folder.is_live() else "Verdict")
        await pilot.press(*way)
        footer = await footer_with(pilot, first)
        assert footer.startswith(f" {first}") and footer.endswith("? help  q quit ")
        whole = {f"{one.keys[0]} {one.binding.description}" for one in keys.actions_of(pilot.app.screen)}
        assert set(re.split(r" │ |  +", footer.strip())) <= whole


async def test_keys_that_do_not_fit_in_the_footer_are_in_the_help(monkeypatch):
    added = [Binding(f"f{n}", f"added({n})", f"added{n}", tooltip=f"Do thing {n}") for n in range(1, 13)]
    crowded = type("Crowded", (RunsScreen,), {"BINDINGS": added, "__module__": RunsScreen.__module__})
    monkeypatch.setattr("gputui.tui.screens.runs.RunsScreen", crowded)
    async with GpuTui().run_test(size=SMALLEST) as pilot:
        await pilot.press("r")
        footer = await footer_with(pilot, "⏎ open")
        assert "added12" not in footer and footer.endswith("? help  q quit ")
        await pilot.resize_terminal(300, 24)
        await footer_with(pilot, "f12 added12")
        await pilot.resize_terminal(*SMALLEST)
        await pilot.press("question_mark")
        await sees(pilot, "↑ ↓ scroll")
        await pilot.press("end")
        assert "Do thing 12" in await sees(pilot, "Open the command palette")


async def test_the_help_is_in_groups_and_a_click_on_the_footer_opens_it():
    async with GpuTui(live("qwen-smoke")).run_test(size=SMALLEST) as pilot:
        footer = await footer_with(pilot, "s stop")
        await pilot.click(offset=(footer.index("? help"), SMALLEST[1] - 1))
        screen = await sees(pilot, "Open the command palette")
    assert re.findall(r"│  (\w[\w ]*?)  ", screen) == ["Run", "Look at", "Charts", "Cursor", "General"]


@pytest.mark.parametrize("name", ["qwen-smoke", "qwen-eager", "script-healthy", "script-slow-data"])
async def test_a_small_verdict_has_the_loss_curve_and_every_figure(name, monkeypatch):
    figures = Verdict.figures.fget
    longest = ("speed", "97% of the reference for this card")
    monkeypatch.setattr(Verdict, "figures", property(lambda verdict: [longest, *figures(verdict)]))
    folder = recording(name)
    async with GpuTui(folder).run_test(size=SMALLEST) as pilot:
        await sees(pilot, "Verdict")
        await sees(pilot, "─ Loss  ")
        await until(pilot, lambda: len(re.findall(f"(?m)^.*{BRAILLE}", shown(pilot.app))) >= 4)
        assert "97% of the reference" in shown(pilot.app)
        await pilot.press("end")
        screen = await sees(pilot, "enter details")
    assert "…" not in screen
    assert Run(folder).verdict().figures[-1][1] in screen


async def test_a_plain_pass_fills_the_screen_and_enter_gives_the_checks_in_full():
    folder = recording()
    async with GpuTui(folder).run_test(size=SMALLEST) as pilot:
        screen = await sees(pilot, "enter details")
        assert all(row.strip() for row in screen.splitlines())
        assert {len(row.rstrip()) for row in screen.splitlines() if row[0] in "╭│╰"} == {80}
        assert all(f" {check.name} " in screen for check in Run(folder).verdict().checks)
        await pilot.press("enter")
        assert "torch 2.11.0" in await sees(pilot, "4.61 GB (limit 8)")


async def test_a_tall_verdict_with_a_finding_has_all_four_charts_whole():
    async with GpuTui(recording("qwen-eager")).run_test(size=(160, 45)) as pilot:
        screen = await sees(pilot, "whole device")
    assert "launch_bound" in screen and "enter details" not in screen


async def test_a_failed_check_comes_before_the_chart():
    async with GpuTui(recording(edit=rewriting("loss", lambda step, loss: 12))).run_test(
        size=SMALLEST
    ) as pilot:
        screen = await sees(pilot, "─ Loss  ")
    assert screen.index("✗ loss") < screen.index("─ Loss  ")


async def test_a_narrow_list_of_runs_drops_columns_and_keeps_the_one_it_is_sorted_by():
    for name in (
        "phi2-inference",
        "tiny-gpt",
        "hrm-tiered-1",
        "script-logged",
        "script-nans",
        "script-resumed",
    ):
        recording(name)
    async with GpuTui().run_test(size=SMALLEST) as pilot:
        await pilot.press("r")
        screen = await sees(pilot, "phi2-inference")
        assert "…" not in screen and "VRAM" not in screen
        await pilot.press(*"sssss")
        screen = await sees(pilot, "by VRAM")
        assert "…" not in screen and "0.454 GB" in screen
