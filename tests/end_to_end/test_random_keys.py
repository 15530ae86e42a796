"""Seeded bursts of random keys on every screen. As over a slow link, a burst comes before any redraw."""

import os
import random
import re
import sys

import pytest
from textual import events

from gputui.recorder import launch
from gputui.tui.app import GpuTui
from gputui.tui.screens import verdict as verdict_screen
from support.commands import ROOT
from support.recordings import live, recording
from support.screens import until

SEEDS = range(int(os.environ.get("RANDOM_KEY_SEEDS", 2)))
BURSTS = 12
NAMED = [
    "enter",
    "escape",
    "tab",
    "shift+tab",
    "up",
    "down",
    "left",
    "right",
    "shift+left",
    "pageup",
    "pagedown",
]
NAMED += ["home", "end", "delete", "backspace", "ctrl+p", "ctrl+r", "ctrl+u", "ctrl+q"]
SYMBOLS = {"space": " ", "slash": "/", "question_mark": "?"}
KEYS = [*NAMED, *SYMBOLS, *"abcdefghklmnopqrstvwxyNS123456", "enter", "escape", "escape"]
SIZES = [(80, 24), (160, 45), (30, 6)]

MARK_TWO = ["r", "space", "space"]
# For each screen: the recording to open, whether it is live, and the keys that lead there.
SCENES = {
    "HomeScreen": (None, False, []),
    "CommandDialog": (None, False, ["c"]),
    "EditScreen": (None, False, ["e"]),
    "Palette": (None, False, ["ctrl+p"]),
    "TextDialog": (None, False, ["question_mark"]),
    "RunsScreen": (None, False, ["r"]),
    "RenameDialog": (None, False, ["r", "n"]),
    "GoalDialog": (None, False, ["r", "k"]),
    "CompareScreen": (None, False, [*MARK_TWO, "c"]),
    "TrialsScreen": ("qwen-eager", False, ["a"]),
    "TuneScreen": ("script-syncs", False, ["a", "y"]),
    "LiveScreen": ("hrm-tiered-1", True, ["n"]),
    "MetricSearch": ("script-logged", True, ["slash"]),
    "ChoiceDialog": ("script-logged", True, ["s"]),
    "VerdictScreen": ("script-syncs", False, []),
    "ProfileScreen": ("profiled", False, ["p"]),
}


def send_at_once(app, keys):
    for key in keys:
        app.post_message(events.Key(key, SYMBOLS.get(key, key if len(key) == 1 else None)))


@pytest.fixture
def harmless(monkeypatch):
    """Keys start no job and no tracker, and do not quit. A run that is started is a live recording."""
    monkeypatch.setattr(launch, "start", lambda *arguments, **options: live("qwen-smoke"))
    monkeypatch.setattr(verdict_screen, "python_module", lambda module: [sys.executable, "-c", ""])
    monkeypatch.setattr(GpuTui, "exit", lambda *arguments, **options: None)


def test_the_scenes_cover_every_screen():
    sources = [path.read_text() for path in (ROOT / "gputui" / "tui" / "screens").glob("*.py")]
    bases = "BaseScreen|FilteredScreen|Dialog|SearchDialog|CommandPalette"
    screens = re.findall(rf"class (\w+)\((?:{bases})\b", "".join(sources))
    assert set(screens) - {"FilteredScreen", "SearchDialog"} == set(SCENES)


@pytest.mark.parametrize(
    "bursts",
    [
        [["ctrl+p", "pageup", "pageup"]],
        [["ctrl+p", "pagedown", "pagedown"]],
        [["ctrl+p"], ["enter", "f", "pageup", "enter"]],
        [["ctrl+p"], ["escape", "escape", "q"]],
        [["ctrl+p"], ["ctrl+q"], ["ctrl+p"]],
    ],
    ids=str,
)
async def test_bursts_around_the_palette(harmless, bursts):
    app = GpuTui(live("qwen-smoke"))
    async with app.run_test() as pilot:
        for burst in bursts:
            await pilot.pause(0.3)
            send_at_once(app, burst)
        await pilot.pause(0.3)
        assert (app.is_running, app.return_code) == (True, None)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("screen", SCENES)
async def test_no_keys_crash_the_app(harmless, screen, seed):
    name, is_live, way = SCENES[screen]
    for other in ("qwen-smoke", "script-syncs", "profiled"):
        recording(other)
    app = GpuTui((live if is_live else recording)(name) if name else None)
    chance = random.Random(f"{screen} {seed}")
    async with app.run_test(size=SIZES[seed % 2]) as pilot:
        await until(pilot, lambda: not name or is_live or type(app.screen).__name__ == "VerdictScreen")
        await pilot.press(*way)
        await until(pilot, lambda: type(app.screen).__name__ == screen)
        for _ in range(BURSTS):
            burst = chance.choices(KEYS, k=chance.choice([1, 2, 4, 8]))
            print(type(app.screen).__name__, burst)
            send_at_once(app, burst)
            if chance.random() < 0.15:
                await pilot.resize_terminal(*chance.choice(SIZES))
            await pilot.pause()
            assert (app.is_running, app.return_code) == (True, None)
