"""What gputui itself costs, each figure beside a bare program's in the same run. Linux only.

python benchmarks/viewer.py [starting] [live] [flooded] [long] [overhead]
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from common import GPUTUI, gputui, scratch_home
from terminal import Screen

from gputui.runs import store
from gputui.runs.folder import RunFolder
from gputui.runs.run import Run

RECORDING = Path(__file__).resolve().parent.parent / "tests" / "recordings" / "tiny-gpt"
BARE_APP = """
from textual.app import App
from textual.widgets import Footer, Label
class Bare(App):
    def compose(self):
        yield Label("Presets")
        yield Footer()
Bare().run()
"""
PACED = """
import gputui, itertools, math, random, sys, time
rate, started = float(sys.argv[1]), time.monotonic()
for step in itertools.count(1):
    gputui.step(5 / math.sqrt(step) + random.random() / 10)
    time.sleep(max(started + step / rate - time.monotonic(), 0))
"""


def median_of(measure: Callable[[], float], times: int = 7) -> float:
    return statistics.median(measure() for _ in range(times))


def run_s(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - started


def first_frame_s(command: list[str], text: str = "Presets") -> float:
    with Screen(command) as screen:
        return screen.seconds_to(text)


def show(what: str, value: float, unit: str, bare: float | None = None, of: str = "") -> None:
    beside = f"{value / bare:6.2f}× {of} ({bare:.3g} {unit})" if bare else ""
    print(f"{what:48}{value:8.3g} {unit:3}{beside}", flush=True)


def copy_recording(count: int) -> None:
    for number in range(len(store.names()), count):
        shutil.copytree(RECORDING, store.root() / f"{number:08x}")


def starting() -> None:
    copy_recording(20)
    python_s = median_of(lambda: run_s([sys.executable, "-c", "import click"]))
    for arguments in (["--help"], ["runs"]):
        seconds = median_of(lambda: run_s([*GPUTUI, *arguments]))  # noqa: B023
        show(f"gputui {arguments[0]}", seconds, "s", python_s, "Python with click")
    pairs = [(first_frame_s(GPUTUI), first_frame_s([sys.executable, "-c", BARE_APP])) for _ in range(21)]
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    show("first frame", ours, "s", bare, "a bare Textual app")
    copy_recording(1000)
    show("gputui runs, with 1,000", median_of(lambda: run_s([*GPUTUI, "runs"]), 3), "s")
    with Screen(GPUTUI) as screen:
        screen.seconds_to("PASS")
        screen.watch(2)
        screen.press("r")
        show("key to the Runs screen, with 1,000", screen.seconds_to("1,000 runs"), "s")
        screen.watch(1)
        show("viewer CPU, idle there", screen.cpu_pct(10)[0], "%")


def start_paced(rate: int) -> tuple[RunFolder, psutil.Process]:
    folder = store.find(gputui("run", "--detach", "--", sys.executable, "-c", PACED, str(rate)).strip())
    return folder, next(
        p for p in psutil.process_iter(["cmdline"]) if str(folder.path) in (p.info["cmdline"] or [])
    )


def key_ms(screen: Screen) -> list[float]:
    times_ms = []
    for _ in range(20):
        screen.press("m")
        times_ms.append(1000 * screen.seconds_to("smoothed"))
        screen.press("m")
        screen.watch(0.37)
    return sorted(times_ms)


def live() -> None:
    with Screen([sys.executable, "-c", BARE_APP]) as screen:
        screen.watch(2)
        bare_mb = screen.peak_mb()
    folder, recorder = start_paced(100)
    with Screen([*GPUTUI, "show", "last"]) as screen:
        screen.watch(5)
        viewer_pct, recorder_pct = screen.cpu_pct(20, recorder)
        show("viewer CPU, live at 100 steps/s", viewer_pct, "%")
        show("recorder CPU", recorder_pct, "%")
        show("viewer memory", screen.peak_mb(), "MB", bare_mb, "a bare Textual app")
        gputui("stop", folder.meta.id)
        screen.watch(3)
        show("viewer CPU, idle on the verdict", screen.cpu_pct(10)[0], "%")
    with Screen(GPUTUI) as screen:
        screen.watch(3)
        show("viewer CPU, idle at home", screen.cpu_pct(10)[0], "%")


def flooded() -> None:
    folder, _ = start_paced(5000)
    with Screen([*GPUTUI, "show", "last"]) as screen:
        screen.watch(5)
        times_ms = key_ms(screen)
    gputui("stop", folder.meta.id)
    show("key to redraw at 5,000 steps/s, median", statistics.median(times_ms), "ms")
    show("  the slowest of 20", times_ms[-1], "ms")
    run = Run(folder)
    show(f"  steps dropped, of {run.lead.steps:,}", run.lead.steps - len(run.lead.series["loss"]), "")


def long_run(steps: int) -> RunFolder:
    """The recording's steps over and over, one to a record, as a slow job writes them: the worst case."""
    path = store.root() / f"long{steps}"
    shutil.copytree(RECORDING, path)
    (path / "verdict.json").unlink()
    records = [json.loads(line) for line in (path / "events.0.jsonl").read_text().splitlines()]
    run = Run(RunFolder(path))
    columns = {
        name: series.y[-1000:].tolist() for name, series in run.lead.series.items() if len(series) > 1000
    }
    readings = [record for record in records if record["type"].endswith("sample")]
    with (path / "events.0.jsonl").open("w") as file:
        file.writelines(
            json.dumps(r) + "\n" for r in records if not r["type"].endswith(("steps", "sample", "exit"))
        )
        for step in range(1, steps + 1):
            now = run.latest_t + 0.6 * step
            series = {name: [values[step % 1000]] for name, values in columns.items()} | {"time": [now]}
            file.write(json.dumps({"type": "steps", "t": now, "step": [step], "series": series}) + "\n")
            if step % 4 == 0:  # The card and the host are each read every 5 s.
                file.write(json.dumps(readings[step // 4 % len(readings)] | {"t": now}) + "\n")
    return RunFolder(path)


def long() -> None:
    for steps in (10_000, 250_000, 1_000_000):
        folder = long_run(steps)
        folder.claim(0)
        command = [*GPUTUI, "show", folder.path.name]
        show(f"opening {steps:,} steps, with no cache", first_frame_s(command, "median"), "s")
        with Screen(command) as screen:
            show("  with its cache", screen.seconds_to("median"), "s")
            screen.watch(1)
            show("  key to redraw", statistics.median(key_ms(screen)), "ms")
            show("  viewer memory", screen.peak_mb(), "MB")


def overhead() -> None:
    job = [
        sys.executable,
        "-c",
        "import gputui, time\nfor _ in range(100): gputui.step(1.0); time.sleep(0.01)",
    ]
    bare_s = median_of(lambda: run_s(job))
    show(
        "start to verdict",
        median_of(lambda: run_s([*GPUTUI, "run", "--", *job])),
        "s",
        bare_s,
        "the bare job",
    )


if __name__ == "__main__":
    for part in (starting, live, flooded, long, overhead):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with scratch_home():
                part()
