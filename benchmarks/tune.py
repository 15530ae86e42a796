"""What `gputui tune` gains on ordinary scripts, and whether `gputui.speed_up` gains the same.

    python benchmarks/tune.py [--budget MINUTES] [--results FOLDER] [NAME...]

The scripts are in benchmarks/scripts, and need torchvision. Each is tuned in a folder of its own, which must
stay as it was. It is then timed unwatched, with and without the two lines that tune prints.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from bare_run import BareRun, copy_script, sped_up_copy, steps_for
from common import gputui, scratch_home

TARGETS = {"resnet": 2.5, "bert": 2.5, "cnn": 2.5, "gpt": 1.5, "gan": None, "lstm": None}


def benchmark(name: str, budget: str, folder: Path) -> dict:
    script = copy_script(name, folder)
    result = json.loads(
        gputui(
            "tune",
            "--json",
            "--lower-precision",
            "--budget",
            budget,
            "--",
            sys.executable,
            script.name,
            cwd=folder,
        )
    )
    result["left_behind"] = [path.name for path in folder.iterdir() if path != script]
    if result["speedups"]:
        steps = steps_for(result["tuned_step_ms"], at_least=result["steps_compared"])
        runs = [BareRun(name, one, steps) for one in (script, sped_up_copy(script, result["code"]))]
        for run in runs:
            run.wait_until_warm()
        result["bare"], result["sped_up"] = (run.figures() for run in runs)
    return result


def summary(name: str, result: dict) -> str:
    words = f"{name}: {result['speedup']:.2f} times"
    if result["speedups"]:
        low, high = result["interval"]
        words += f" ({low:.2f} to {high:.2f}) with {','.join(result['speedups'])}"
        words += f", and {result['bare']['step_ms'] / result['sped_up']['step_ms']:.2f} unwatched"
    if TARGETS[name]:
        words += f"; the target is {TARGETS[name]}"
    words += f"; {len(result['trials'])} trials in {result['duration_s']:.0f} s"
    return words + (f"; LEFT BEHIND: {result['left_behind']}" if result["left_behind"] else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(TARGETS))
    parser.add_argument("--budget", default="10")
    parser.add_argument("--results", type=Path, help="a folder for each script's JSON")
    options = parser.parse_args()
    with scratch_home():
        for name in options.names:
            with tempfile.TemporaryDirectory() as folder:
                result = benchmark(name, options.budget, Path(folder))
            print(summary(name, result), flush=True)
            if options.results:
                (options.results / f"{name}.json").write_text(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
