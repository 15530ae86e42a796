"""How long a preset takes to start: cold from the command, and warm from Enter on the home screen.

python benchmarks/start.py [--repeat N] [PRESET...]
"""

import argparse
import statistics
import time

import psutil
from common import GPUTUI, scratch_home
from terminal import Screen

from gputui.config import presets
from gputui.protocol.series import StepSeries
from gputui.runs import store
from gputui.runs.run import Run

DOWN = "\x1b[B"


def timed(preset: str, screen: Screen, began: float) -> tuple[float, float]:
    """The seconds from `began` to the end of the run's first step, and to its verdict on the screen."""
    screen.seconds_to("Verdict")
    verdict_s = time.time() - began
    run = Run(store.find("last"))
    if run.meta.name != preset or not run.verdict().passed:
        raise SystemExit(f"{run.meta.name}: {run.verdict().headline}")
    return run.lead.series[StepSeries.TIME].first - began, verdict_s


def cold(preset: str) -> tuple[float, float]:
    began = time.time()
    with Screen([*GPUTUI, "--preset", preset]) as screen:
        return timed(preset, screen, began)


def wait_until_warm(screen: Screen) -> list[psutil.Process]:
    """The warm worker's processes, once they use no CPU."""
    while True:
        screen.watch(0.1)
        warm = [one for one in screen.process.children(recursive=True) if "worker.warm" in str(one.cmdline())]
        if len(warm) == 2 and not any(screen.cpu_pct(1, *warm)[1:]):
            return warm


def warm(preset: str, screen: Screen) -> tuple[float, float]:
    screen.press("\x1b[H" + DOWN * list(presets.available()).index(preset))
    screen.watch(0.5)
    began = time.time()
    screen.press("\r")
    times = timed(preset, screen, began)
    screen.press("\x1b")
    screen.seconds_to("Latest runs")
    return times


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("presets", nargs="*", default=["tiny-gpt"])
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    began = time.time()
    with scratch_home(), Screen(GPUTUI) as screen:
        processes = wait_until_warm(screen)
        ram_mb = sum(process.memory_full_info().pss for process in processes) / 1e6
        print(f"The warm worker is idle after {time.time() - began - 1:.1f} s, and holds {ram_mb:.0f} MB.")
        print("| Preset | To | Cold | Warm | Ratio |\n" + "| --- " * 5 + "|")
        for preset in arguments.presets:
            warm(preset, screen)  # The very first run also fills the driver's and the disk's caches.
            pairs = [(cold(preset), warm(preset, screen)) for _ in range(arguments.repeat)]
            for index, goal in enumerate(("the first step", "the verdict")):
                cold_s, warm_s = (statistics.median(pair[side][index] for pair in pairs) for side in (0, 1))
                print(f"| `{preset}` | {goal} | {cold_s:.2f} s | {warm_s:.2f} s | {warm_s / cold_s:.2f} |")


if __name__ == "__main__":
    main()
