"""Draws the screenshots from the recorded runs in tests/recordings.

    python screenshots/draw.py              the README's
    python screenshots/draw.py FOLDER       every screen at 80x24 and 160x45, dark and light, to look over

The GPU strip on the home screen replays NVML readings from the same recordings.
"""

import asyncio
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TESTS = HERE.parent / "tests"
sys.path.insert(0, str(TESTS / "scripted"))
os.environ |= {"SCRIPTED_NVML": '{"pids": []}', "GPUTUI_COLD": "1"}

from tuning import RecordedTuner  # noqa: E402

from gputui.runs import store  # noqa: E402
from gputui.runs.folder import RunFolder  # noqa: E402
from gputui.tui.app import GpuTui  # noqa: E402
from gputui.tui.screens.tune import TuneScreen  # noqa: E402

# Each scene: the recording to open, the step at which it is still live, and the keys to press.
TUNING = (None, None, [])
SCENES = {
    "tune": TUNING,
    "home": (None, None, ["down"]),
    "live": ("qwen-smoke", 38, []),
    "verdict": ("qwen-smoke-warm", None, []),
    "finding": ("qwen-eager", None, []),
    "profile": ("profiled", None, ["p"]),
    "compare": (None, None, ["r", "slash", *"batch_size", "enter", "S", "home", *["space"] * 6, "c", "m"]),
}
MORE_SCENES = {
    "loading": ("qwen-smoke", 0, ["o"]),
    "cursor": ("tiny-gpt", None, ["v", "1", "l", "left", "shift+left", "shift+left"]),
    "charts": ("tiny-gpt", None, ["v"]),
    "runs": (None, None, ["r", "space", "space"]),
    "operators": (
        None,
        None,
        ["r", "slash", *"faults", "enter", "end", "space", "up", "space", "c", "p"],
    ),
    "sped-up": ("script-lora", None, []),
    "speeding-up": ("script-lora", 70, []),
    "syncs": ("script-syncs", None, ["p", "n"]),
    "found": ("qwen-eager", 45, []),
    "tiers": ("hrm-tiered-1", 50, []),
    "card": ("gpu-check", None, ["v"]),
    "cards": ("gpu-check-two-ranks", None, []),
    "details": ("qwen-smoke", None, ["enter"]),
    "inference": ("phi2-inference", None, ["v"]),
    "edit": (None, None, ["down", "e", "down", "down"]),
    "help": ("qwen-smoke", 38, ["?"]),
    "quit": ("qwen-smoke", 38, ["q"]),
}


def rewind(folder: RunFolder, step: int) -> int:
    """Cuts a run back to how it stood at a step, and makes it live until the descriptor is closed."""
    kept = []
    for line in folder.events_path(0).read_text().splitlines(keepends=True):
        if max(json.loads(line).get("step") or [0]) > step:
            break
        kept.append(line)
    folder.events_path(0).write_text("".join(kept))
    (folder.path / "verdict.json").unlink()
    return folder.claim(0)


async def shoot(scene: tuple, size: tuple[int, int], theme: str, target: Path) -> None:
    recording, step, keys = scene
    with tempfile.TemporaryDirectory() as home:
        os.environ["GPUTUI_HOME"] = home
        # Those cut short for a sweep, and the scripts, would crowd the presets out of the home screen's list.
        left_out = () if recording or "r" in keys else ("batch-*", "hrm-*", "script-*")
        shutil.copytree(TESTS / "recordings", store.root(), ignore=shutil.ignore_patterns(*left_out))
        folder = RunFolder(store.root() / recording) if recording else None
        heartbeat = None if step is None else rewind(folder, step)
        app = GpuTui(folder, screen=(lambda: TuneScreen(RecordedTuner())) if scene is TUNING else None)
        app.theme = f"gputui-{theme}"
        async with app.run_test(size=size) as pilot:
            await pilot.pause(0.5)
            await pilot.press(*keys)
            await pilot.pause(0.3)
            # Without the web font, which a README cannot load anyway.
            target.write_text(re.sub(r"@font-face \{.*?\}\s*", "", app.export_screenshot(), flags=re.DOTALL))
        if heartbeat is not None:
            os.close(heartbeat)


async def main() -> None:
    if len(sys.argv) == 1:
        for name, scene in SCENES.items():
            await shoot(scene, (164, 38) if scene is TUNING else (150, 46), "dark", HERE / f"{name}.svg")
        return
    folder, *names = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, scene in (SCENES | MORE_SCENES).items():
        for size in ((80, 24), (160, 45)) * (name in names or not names):
            for theme in ("dark", "light"):
                await shoot(scene, size, theme, Path(folder, f"{name}-{size[0]}-{theme}.svg"))


if __name__ == "__main__":
    asyncio.run(main())
