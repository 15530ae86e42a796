"""What `gputui tune` gains on ordinary scripts, and whether the code that it prints gains the same.

    python benchmarks/tune.py [--budget MINUTES] [--results FOLDER] [NAME...]

The scripts are in benchmarks/scripts, and need torchvision. Each is tuned in a folder of its own, which must
stay as it was. The printed code is then pasted in, and both forms are timed with no gputui.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import gputui, scratch_home

HERE = Path(__file__).resolve().parent
TARGETS = {"resnet": 2.5, "bert": 2.5, "cnn": 2.5, "gpt": 1.5, "gan": None, "lstm": None}
OPTIMIZERS = {"gan": 2}
TIMED_MS, MOST_STEPS = 2000, 900
"""The form that is tuned by hand runs for so long, within the first of the CNN's epochs."""


def pasted(source: str, code: str) -> str:
    lines, number = source.splitlines(), int(re.match(r"# In \S+, above line (\d+):", code)[1])
    indent = re.match(r"\s*", lines[number - 1])[0]
    lines[number - 1 : number - 1] = [indent + line for line in code.splitlines()]
    return "\n".join(lines) + "\n"


def bare_runs(name: str, scripts: list[Path], updates: int) -> list[dict]:
    """Starts the scripts side by side, and has them timed in turn."""
    command = [sys.executable, str(HERE / "stopwatch.py"), str(updates), str(OPTIMIZERS.get(name, 1))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    runs = [subprocess.Popen([*command, script], cwd=script.parent, **pipes) for script in scripts]
    for run in runs:
        if run.stdout.readline() != "warm\n":
            raise SystemExit(f"{run.args[-1]} did not get through its first steps.")
    figures = []
    for run in runs:
        print(file=run.stdin, flush=True)
        figures.append(json.loads(run.stdout.readline()))
        run.wait()
    return figures


def benchmark(name: str, budget: str, folder: Path) -> dict:
    script = Path(shutil.copy(HERE / "scripts" / f"{name}.py", folder))
    result = json.loads(
        gputui("tune", "--json", "--budget", budget, "--", sys.executable, script.name, cwd=folder)
    )
    result["left_behind"] = [path.name for path in folder.iterdir() if path != script]
    if result["speedups"]:
        by_hand = script.with_name("by_hand.py")
        by_hand.write_text(pasted(script.read_text(), result["code"]))
        steps = max(result["steps_compared"], min(int(TIMED_MS / result["tuned_step_ms"]), MOST_STEPS))
        result["bare"], result["by_hand"] = bare_runs(name, [script, by_hand], steps)
    return result


def summary(name: str, result: dict) -> str:
    words = f"{name}: {result['speedup']:.2f} times"
    if result["speedups"]:
        low, high = result["interval"]
        words += f" ({low:.2f} to {high:.2f}) with {','.join(result['speedups'])}"
        words += f", and {result['bare']['step_ms'] / result['by_hand']['step_ms']:.2f} by hand"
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
