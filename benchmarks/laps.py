"""The stopwatch that auto.py puts into a copy of a script. It is the same with and without gputui.

It adds no hook to torch, so it sees each step whatever a speed-up skips, and holds none of them back.
It reads laps.json. After the first step it writes `ready` and waits for `go`, from which its time counts.
When the time is up it writes times.json, and ends the script as `sys.exit()` would.
"""

import atexit
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "laps.json").read_text())
PERIOD = SETTINGS["period"]
BETWEEN_MARKS_S = 0.5
"""A mark waits for the GPU, so marks are rare."""
EVERY_LOSS_UNTIL = 300

steps, began, pid = 0, 0.0, os.getpid()
marks: list[tuple[int, float]] = []
losses: dict[int, torch.Tensor] = {}


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def wait_for_turn() -> None:
    now()
    (FOLDER / "ready").touch()
    while not (FOLDER / "go").exists():
        if not FOLDER.exists():
            raise SystemExit("The benchmark has gone.")
        time.sleep(0.05)


def lap(loss: torch.Tensor) -> None:
    """Counts a step."""
    global steps, began
    steps += 1
    if steps <= EVERY_LOSS_UNTIL or steps % 20 == 0:
        losses[steps] = loss.detach().clone()
    if steps == 1:
        wait_for_turn()
        began = now()
        marks.append((1, 0.0))
        return
    last = steps == SETTINGS["steps"]
    if last or (steps % PERIOD == 0 and time.perf_counter() - began > marks[-1][1] + BETWEEN_MARKS_S):
        marks.append((steps, now() - began))
        if last or (not SETTINGS["steps"] and len(marks) > 2 and marks[-1][1] >= SETTINGS["seconds"]):
            report()
            raise SystemExit(0)


def watch(trainer: object) -> None:
    """Counts the steps of a Trainer, whose loop is not in the script."""
    from transformers import TrainerCallback

    training_step, passes = trainer.training_step, []

    def keep_the_loss(*arguments: object, **options: object) -> torch.Tensor:
        loss = training_step(*arguments, **options)
        passes.append(loss.detach().clone())
        return loss

    class Laps(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            lap(sum(passes))
            passes.clear()

    trainer.training_step = keep_the_loss
    trainer.add_callback(Laps())


@atexit.register
def report() -> None:
    if os.getpid() != pid or (FOLDER / "times.json").exists():
        return
    times = {
        "marks": marks,
        "losses": {step: loss.item() for step, loss in losses.items()},
        "reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
    }
    (FOLDER / "times.part").write_text(json.dumps(times))
    (FOLDER / "times.part").rename(FOLDER / "times.json")


random.seed(0)
np.random.seed(0)
torch.manual_seed(0)
if not SETTINGS["cudnn_attention"]:
    torch.backends.cuda.enable_cudnn_sdp(False)
