"""What `gputui tune` gains on ordinary scripts, and how long it takes, beside what `--speedups auto` gains.

    python benchmarks/tune.py [--budget MINUTES] [--lower-precision] [--results FOLDER] [NAME...]

The scripts are in benchmarks/scripts. Each is tuned in a folder of its own, which must stay as it was. It is
then timed with the stopwatch of auto.py: bare, under `auto`, and under the speed-ups that tune has kept.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import auto
from auto import TRAINER, Script
from common import gputui, scratch_home
from made_up import make_up

auto.SCRIPTS |= {
    "resnet": Script(1, auto_s=16),
    "bert": Script(1, TRAINER, bare_s=6, auto_s=12),
    "cnn": Script(1, period=938, auto_s=14),
    "gpt": Script(1, bare_s=4, auto_s=8),
}
NAMES = ["resnet", "bert", "cnn", "gpt", "gan", "lstm", "lora_trainer"]
TARGETS_AT_LOWER_PRECISION = {"resnet": 3, "bert": 3}
FIRST_RESULT_S = 180


def tuned(name: str, scratch: Path, options: argparse.Namespace) -> dict:
    folder = scratch / name
    folder.mkdir()
    (folder / "data").symlink_to(scratch / "data")
    shutil.copy(auto.HERE / "scripts" / f"{name}.py", folder)
    before = set(folder.iterdir())
    flags = ["--budget", options.budget, *["--lower-precision"] * options.lower_precision]
    command = ["--", sys.executable, f"{name}.py"]
    result = json.loads(gputui("tune", "--json", *flags, *command, cwd=folder, shows_progress=True))
    result["left_behind"] = [path.name for path in set(folder.iterdir()) - before]
    return result


def by_the_stopwatch(name: str, speedups: list[str], scratch: Path) -> dict[str, float]:
    """The step of each side. They start together, and are timed in turn."""
    script = auto.SCRIPTS[name]
    sides = {"bare": "", "auto": "auto"} | ({"tuned": ",".join(speedups)} if speedups else {})
    runs = {}
    for side, names in sides.items():
        (folder := scratch / f"{name}-{side}-timed").mkdir()
        (folder / "data").symlink_to(scratch / "data")
        options = auto.parse(["--ahead", "2", "--patience", "150", "--speedups", names])
        kind = "auto" if names else "no_cudnn" if script.lengths_vary else "bare"
        runs[side] = auto.Run(name, kind, folder, options)
    try:
        while any(run.state != "done" for run in runs.values()):
            auto.advance(list(runs.values()), options)
            time.sleep(0.05)
    finally:
        for run in runs.values():
            if run.state not in ("new", "done"):
                run.kill()
    marks = {side: run.result().get("marks", []) for side, run in runs.items()}
    shares = dict.fromkeys(sides, script.steady_from) | {"bare": 0.5}
    return {side: auto.steady_ms(marks[side], shares[side]) for side in sides if len(marks[side]) > 1}


def summary(name: str, result: dict, options: argparse.Namespace) -> str:
    lines = [f"{name}: {len(result['trials'])} trials in {result['duration_s']:.0f} s"]
    if result["speedups"]:
        (low, high), first_s = result["interval"], result["first_result_s"]
        steps = f"{result['baseline_step_ms']:.3g} to {result['tuned_step_ms']:.3g} ms"
        kept = ",".join(result["speedups"])
        lines += [
            f"{result['speedup']:.2f} times ({low:.2f} to {high:.2f}), {steps}: {kept}",
            f"the first result after {first_s:.0f} s{'' if first_s <= FIRST_RESULT_S else ': MISSED'}",
        ]
    if options.lower_precision and (target := TARGETS_AT_LOWER_PRECISION.get(name)):
        lines.append(f"target {target}: {'met' if result['speedup'] >= target else 'MISSED'}")
    if step_ms := result.get("stopwatch_ms"):
        gains = (f"{side} {ms:.3g} ms ({step_ms['bare'] / ms:.2f})" for side, ms in step_ms.items())
        lines.append(f"by the stopwatch: {', '.join(gains)}")
    if result["left_behind"]:
        lines.append(f"LEFT BEHIND: {result['left_behind']}")
    return "\n    ".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--budget", default="10")
    parser.add_argument("--lower-precision", action="store_true")
    parser.add_argument("--no-stopwatch", action="store_true")
    parser.add_argument("--results", type=Path, help="a folder for each script's JSON")
    parser.add_argument("--tiny", action="store_true", help="small language models and data, for a CPU")
    options = parser.parse_args()
    with scratch_home(), tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        auto.set_the_environment(scratch)
        make_up(scratch / "data", options.tiny)
        for name in options.names:
            result = tuned(name, scratch, options)
            if not options.no_stopwatch:
                result["stopwatch_ms"] = by_the_stopwatch(name, result["speedups"], scratch)
            print(summary(name, result, options), flush=True)
            if options.results:
                (options.results / f"{name}.json").write_text(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
