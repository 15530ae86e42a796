"""Whether tune's trials show the gain that a script has where nothing watches or guards it.

    python benchmarks/trial_cost.py FOLDER NAME...

FOLDER holds the results of benchmarks/tune.py. The script and its winner each run as trials of a proof and
unwatched. All of the runs start side by side, and are then timed in turn.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

from bare_run import BareRun, copy_script, sped_up_copy, steps_for
from common import scratch_home

from gputui.analysis.compare.statistics import ratio
from gputui.config import presets, resolve
from gputui.protocol.speedups import in_order
from gputui.protocol.trials import Pace
from gputui.recorder.launch import LaunchOptions
from gputui.trials.tune.budget import TrialRequest
from gputui.trials.tune.timed_trial import TimedTrial, TrialState

PAIRS, FEWEST_STEPS = 3, 96


class TrialRun:
    """A trial, with the methods of a BareRun."""

    def __init__(self, script: Path, speedups: list[str], steps: int) -> None:
        config = resolve.resolve(presets.of_command([sys.executable, script.name]))
        pace = Pace(steps, least_s=0, most_s=600, tail_s=1, times_phases=False)
        request = TrialRequest(frozenset(in_order(speedups)), pace)
        self._trial = TimedTrial(request, config, LaunchOptions(cwd=str(script.parent)), is_concurrent=True)

    def wait_until_warm(self) -> None:
        self._wait_for(TrialState.WAITING)

    def figures(self) -> dict:
        self._trial.release()
        self._wait_for(TrialState.OVER)
        return {"step_ms": self._trial.measurement.step_ms}

    def _wait_for(self, state: TrialState) -> None:
        while self._trial.state is not state:
            time.sleep(0.05)
            self._trial.poll()
            if self._trial.measurement and self._trial.measurement.failure:
                raise SystemExit(self._trial.measurement.failure)


def step_times(name: str, result: dict, folder: Path) -> dict[tuple[str, str], list[float]]:
    """By the way and the side."""
    script = copy_script(name, folder)
    sped_up = sped_up_copy(script, result["code"])
    before, after = (steps_for(result[key], FEWEST_STEPS) for key in ("baseline_step_ms", "tuned_step_ms"))
    runs = []
    for _ in range(PAIRS):
        runs += [
            (("in trials", "before"), TrialRun(script, [], before)),
            (("unwatched", "before"), BareRun(name, script, before)),
            (("in trials", "after"), TrialRun(script, result["speedups"], after)),
            (("unwatched", "after"), BareRun(name, sped_up, after)),
        ]
    for _, run in runs:
        run.wait_until_warm()
    times = {}
    for key, run in runs:
        times.setdefault(key, []).append(run.figures()["step_ms"])
        print(f"  {name} {key[0]}, {key[1]}: {times[key][-1]:.2f} ms", file=sys.stderr)
    return times


def summary(before: list[float], after: list[float]) -> str:
    gain = ratio([1 / one for one in before], [1 / one for one in after])
    low, high = gain.interval
    steps = f"{geometric_mean(before):.2f} to {geometric_mean(after):.2f} ms"
    return f"{steps}, {gain.value:.2f} times ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="+")
    options = parser.parse_args()
    with scratch_home():
        for name in options.names:
            result = json.loads((options.results / f"{name}.json").read_text())
            with tempfile.TemporaryDirectory() as folder:
                times = step_times(name, result, Path(folder))
            for way in ("in trials", "unwatched"):
                print(f"{name} {way}: {summary(times[way, 'before'], times[way, 'after'])}", flush=True)


if __name__ == "__main__":
    main()
