"""What `gputui run --speedups auto` gains on scripts that are written as tutorials write them.

    python benchmarks/auto.py [OPTIONS] [NAME...]

The scripts are in benchmarks/scripts, and need torchvision, timm, peft, datasets and trl. Each runs bare and
under gputui, with the same seeds and the same stopwatch (laps.py). A step's time is the wall time of the
later half of a run, in whole epochs with their evaluations, over its steps. The fine-tunes take longer to set
up, so lora_trainer is timed from a minute after its first step, and the other two likewise.

cuDNN's attention is slow on each length that is new to it, which would flatter a gain. Where lengths vary, a
script also runs bare without it, and the faster of the two counts.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from common import GPUTUI, scratch_home
from made_up import make_up

HERE = Path(__file__).resolve().parent
NO_SLOWER = 0.98
STEADY_WITHIN = 1.1
EARLY_STEPS = 100
"""Later, rounding alone can lead two runs apart."""


@dataclass(frozen=True)
class Script:
    target: float
    line: str = "optimizer.step()"
    """The line that the stopwatch goes on, which a step passes once."""
    loss: str = "loss"
    period: int = 1
    """The steps from one evaluation, or start of the loader, to the next."""
    bare_s: float = 8
    auto_s: float = 16
    steady_from: float = 0.5
    """The share of the run under gputui that is not timed, as it is still setting up."""
    lengths_vary: bool = False
    alone: bool = False
    """It needs the card's memory to itself."""


TRAINER = "trainer.train()"
SCRIPTS = {
    "lora_trainer": Script(6, TRAINER, bare_s=12, auto_s=72, steady_from=5 / 6, lengths_vary=True),
    "lora_trl": Script(3, TRAINER, auto_s=42, steady_from=0.75, lengths_vary=True),
    "mnist_cnn": Script(6, period=938, auto_s=18),
    "vae": Script(4, period=469, auto_s=14),
    "lstm": Script(1.4, bare_s=6, auto_s=12),
    "transformer_lm": Script(1.4, "total += loss.item()", period=500, auto_s=14),
    "nanogpt": Script(1.5, "optimizer.zero_grad(set_to_none=True)", period=250),
    "vit": Script(1.6, "scaler.update()", period=148, auto_s=32),
    "gan": Script(NO_SLOWER, "optG.step()", "lossG", period=16, auto_s=14),
    "dqn": Script(NO_SLOWER, auto_s=12),
    "diffusion": Script(NO_SLOWER, auto_s=14),
    "dpo": Script(NO_SLOWER, TRAINER, auto_s=60, steady_from=0.8, lengths_vary=True),
    "pretrain": Script(NO_SLOWER, auto_s=20, alone=True),
}


def with_stopwatch(name: str) -> str:
    """The script's source, with the same line numbers."""
    script, source = SCRIPTS[name], (HERE / "scripts" / f"{name}.py").read_text()
    if source.count(script.line) != 1:
        raise SystemExit(f"{name}.py must hold `{script.line}` once.")
    timed = (
        f"laps.watch(trainer); {TRAINER}"
        if script.line == TRAINER
        else f"{script.line}; laps.lap({script.loss})"
    )
    return "import laps; " + source.replace(script.line, timed)


class Run:
    """One side of one script. It starts, waits after its first step, is timed, and ends."""

    def __init__(self, name: str, side: str, scratch: Path, options: argparse.Namespace) -> None:
        self.name, self.side, self.options, self.script = name, side, options, SCRIPTS[name]
        self.folder = scratch / f"{name}-{side}"
        self.state, self.deadline, self.timed_out = "new", math.inf, False
        self.seconds = options.scale * (self.script.auto_s if side == "auto" else self.script.bare_s)

    def start(self) -> None:
        self.folder.mkdir()
        (self.folder / "data").symlink_to(self.folder.parent / "data")
        (self.folder / f"{self.name}.py").write_text(with_stopwatch(self.name))
        shutil.copy(HERE / "laps.py", self.folder)
        settings = {
            "period": 1 if self.options.tiny else self.script.period,
            "seconds": self.seconds,
            "steps": self.options.steps,
            "cudnn_attention": self.side != "no_cudnn",
        }
        (self.folder / "laps.json").write_text(json.dumps(settings))
        command = [sys.executable, f"{self.name}.py"]
        if self.side == "auto":
            # Waiting for its turn is no stall.
            watch = ["run", "--json", "--set=checks.warn_stall_s=3600", "--speedups", self.options.speedups]
            command = [*GPUTUI, *watch, "--", *command]
        with (self.folder / "stdout").open("w") as out, (self.folder / "stderr").open("w") as errors:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=out, stderr=errors
            )
        self.enter("starting", 2 * self.options.patience)

    def go(self) -> None:
        (self.folder / "go").touch()
        self.enter("timed", self.seconds + self.options.patience)

    def enter(self, state: str, within_s: float = math.inf) -> None:
        self.state, self.deadline = state, time.monotonic() + within_s

    def follow(self) -> None:
        if self.process.poll() is not None:
            self.enter("done")
        elif time.monotonic() > self.deadline:
            self.timed_out = True
            self.kill()
        elif self.state == "starting" and (self.folder / "ready").exists():
            self.enter("ready")
        elif self.state == "timed" and (self.folder / "times.json").exists():
            self.enter("ending", self.options.patience)

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.kill()

    def read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def verdict(self) -> dict:
        with suppress(ValueError):
            return json.loads(self.read("stdout")) if self.side == "auto" else {}
        return {}

    def output(self) -> str:
        """Under gputui, stdout has only the verdict."""
        return ("" if self.verdict() else self.read("stdout")) + self.read("stderr")

    def result(self) -> dict:
        result = json.loads(self.read("times.json") or "{}") | {"verdict": self.verdict()}
        if self.timed_out:
            result["failure"] = "ran out of time"
        elif self.process.returncode:
            result["failure"] = f"exited with {self.process.returncode}"
        elif len(result.get("marks", ())) < 2:
            result["failure"] = "made too few steps"
        return result


def step_ms(first: list, last: list) -> float:
    """Between two marks, each of which is a step's number and its time."""
    return 1000 * (last[1] - first[1]) / (last[0] - first[0])


def steady_ms(marks: list, share: float = 0.5) -> float:
    return step_ms(
        next((mark for mark in marks[:-1] if mark[1] >= share * marks[-1][1]), marks[-2]), marks[-1]
    )


def steady_after_s(marks: list, steady_step_ms: float) -> float:
    """The first mark from which both the next two seconds and the rest of the run have the steady speed."""
    limit = STEADY_WITHIN * steady_step_ms
    for mark in marks[:-1]:
        soon = next((later for later in marks if later[1] >= mark[1] + 2), marks[-1])
        if max(step_ms(mark, soon), step_ms(mark, marks[-1])) <= limit:
            return mark[1]
    return marks[-1][1]


def loss_gap(one: dict, other: dict) -> str:
    def largest(steps: list[str]) -> str:
        gaps = {step: abs(one[step] - other[step]) for step in steps}
        step = max(steps, key=lambda step: math.inf if math.isnan(gaps[step]) else gaps[step])
        return f"{gaps[step]:.2g} up to step {steps[-1]} (at {step}, of {one[step]:.4g})"

    common = [step for step in one if step in other]
    early = [step for step in common if int(step) <= EARLY_STEPS]
    return largest(common) if early == common else f"{largest(early)}, {largest(common)}"


def row(name: str, sides: dict[str, dict]) -> str:
    timed = {side: result for side, result in sides.items() if len(result.get("marks", ())) > 1}
    shares = {"auto": SCRIPTS[name].steady_from}
    ms = {side: steady_ms(result["marks"], shares.get(side, 0.5)) for side, result in timed.items()}
    bare = timed.get(min((side for side in ms if side != "auto"), key=ms.get, default=None))
    auto, target = timed.get("auto"), SCRIPTS[name].target
    head = [f"{side} {ms[side]:.2f} ms, {timed[side]['reserved_gb']:.1f} GB" for side in ms]
    details = [f"FAILED: {side} {one['failure']}" for side, one in sides.items() if "failure" in one]
    if bare and auto:
        ratio = steady_ms(bare["marks"]) / ms["auto"]
        head.append(f"{ratio:.2f} times, target {target}: {'met' if ratio >= target else 'MISSED'}")
        if bare["marks"][-1][0] == auto["marks"][-1][0]:
            head.append(f"whole run {bare['marks'][-1][1] / auto['marks'][-1][1]:.2f} times")
        details.append(f"losses differ by {loss_gap(bare['losses'], auto['losses'])}")
    if "bare" in timed and "no_cudnn" in timed:
        details.append(f"the bare runs by {loss_gap(timed['bare']['losses'], timed['no_cudnn']['losses'])}")
    if auto:
        steps, seconds = auto["marks"][-1]
        after_s = steady_after_s(auto["marks"], ms["auto"])
        head.append(f"steady after {after_s:.1f} s, {steps} steps in {seconds:.0f} s")
    verdict = sides.get("auto", {}).get("verdict", {})
    if "metrics" in verdict:
        kept = ", ".join(verdict["environment"]["speedups"]) or "nothing"
        details.append(
            f"verdict: {verdict['status']}, speedup {verdict['metrics'].get('speedup')}, kept {kept}"
        )
        details += [f"notice: {notice}" for notice in verdict["notices"]]
    return "\n    ".join([f"{name}: {' | '.join(head)}", *details])


def sides_of(name: str, options: argparse.Namespace) -> list[str]:
    bare = ["bare"]
    if SCRIPTS[name].lengths_vary:
        bare = ["no_cudnn"] if options.one_bare else ["bare", "no_cudnn"]
    return ([] if options.no_bare or options.bare_from else bare) + ([] if options.no_auto else ["auto"])


def advance(runs: list[Run], options: argparse.Namespace) -> None:
    """Starts the runs that there is room for, and gives a turn to those that can have one."""
    for run in runs:
        if run.state not in ("new", "done"):
            run.follow()
    for run in (run for run in runs if run.state == "new"):
        live = [one for one in runs if one.state not in ("new", "done")]
        crowded = any(one.script.alone for one in [run, *live])
        if len(live) >= (1 if crowded else options.together + options.ahead):
            break
        run.start()
    states = [run.state for run in runs]
    # The first runs all start at once, which would slow down any that was timed meanwhile.
    if options.together > 1 or "starting" not in states[: options.together + options.ahead]:
        for run in [run for run in runs if run.state == "ready"][: options.together - states.count("timed")]:
            run.go()


def benchmark(runs: list[Run], options: argparse.Namespace) -> bool:
    """Prints each script's row once its runs are done. Returns whether all ended well."""
    earlier = json.loads(options.bare_from.read_text()) if options.bare_from else {}
    results: dict[str, dict[str, dict]] = {}
    while unreported := [name for name in options.names if name not in results]:
        time.sleep(0.05)
        advance(runs, options)
        for name in unreported:
            own = [run for run in runs if run.name == name]
            if any(run.state != "done" for run in own):
                continue
            results[name] = {side: one for side, one in earlier.get(name, {}).items() if side != "auto"}
            results[name] |= {run.side: run.result() for run in own}
            print(row(name, results[name]), flush=True)
            for run in own:
                if "failure" in results[name][run.side]:
                    print(run.output()[-1200:], flush=True)
                if options.output:
                    with (options.output / "output.log").open("a") as log:
                        log.write(f"===== {name} {run.side}\n{run.output()}\n")
            if options.output:
                (options.output / "results.json").write_text(json.dumps(results))
    return not any("failure" in one for sides in results.values() for one in sides.values())


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(SCRIPTS)}")
    add("--speedups", default="auto", help="others, in place of auto")
    add("--no-bare", action="store_true", help="skips the bare runs")
    add("--no-auto", action="store_true", help="skips the runs under gputui")
    add(
        "--one-bare", action="store_true", help="where lengths vary, runs bare only without cuDNN's attention"
    )
    add("--bare-from", type=Path, metavar="JSON", help="takes the bare runs from an earlier results.json")
    add("--scale", type=float, default=1, help="multiplies the time that each run trains for")
    add("--steps", type=int, help="runs so many steps on each side, in place of a time")
    add(
        "--together", type=int, default=1, metavar="N", help="trains N runs at once: the times are then rough"
    )
    add(
        "--ahead", type=int, default=0, metavar="N", help="lets N more runs start up, and wait for their turn"
    )
    add("--patience", type=float, default=90, metavar="SECONDS", help="ends a run that is so much overdue")
    add("--output", type=Path, metavar="FOLDER", help="gets output.log and results.json, with the verdicts")
    add("--tiny", action="store_true", help="small language models and data, to try the scripts on a CPU")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(SCRIPTS):
        parser.error(f"no such script: {', '.join(sorted(unknown))}")
    options.names = sorted(dict.fromkeys(options.names or SCRIPTS), key=lambda name: SCRIPTS[name].alone)
    return options


def set_the_environment(scratch: Path) -> None:
    # The runs have folders of their own, from which a checkout that is not installed is out of sight.
    paths = [str(HERE.parent), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "hub"), "PYTHONUNBUFFERED": "1"}


def main() -> None:
    options = parse()
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
    with scratch_home(), tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        set_the_environment(scratch)
        make_up(scratch / "data", options.tiny)
        runs = [
            Run(name, side, scratch, options) for name in options.names for side in sides_of(name, options)
        ]
        try:
            sys.exit(0 if benchmark(runs, options) else 1)
        finally:
            for run in runs:
                if run.state not in ("new", "done"):
                    run.kill()


if __name__ == "__main__":
    main()
