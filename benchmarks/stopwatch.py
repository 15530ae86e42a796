"""Times a script's steps with no gputui: stopwatch.py STEPS OPTIMIZERS SCRIPT.

It says "warm" after the first steps, and waits for a line. It then prints the mean time of the later steps,
and their mean loss, as JSON.
"""

import json
import os
import runpy
import signal
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

steps, optimizers, script = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
report, sys.stdout, sys.argv = sys.stdout, sys.stderr, [script]
first_timed, updates, began, losses = steps // 3, 0, 0.0, []
backward = torch.Tensor.backward
os.setpgrp()


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def keep_the_loss(loss: torch.Tensor, *arguments: object, **options: object) -> None:
    if updates >= (steps - 20) * optimizers:
        losses.append(loss.detach().clone())
    backward(loss, *arguments, **options)


def count(*_: object) -> None:
    global updates, began
    updates += 1
    if updates == 5 * optimizers:
        now()
        print("warm", file=report, flush=True)
        input()
    elif updates == first_timed * optimizers:
        began = now()
    elif updates == steps * optimizers:
        step_ms = 1000 * (now() - began) / (steps - first_timed)
        print(json.dumps({"step_ms": step_ms, "last_loss": float(sum(losses)) / 20}), file=report, flush=True)
        os.killpg(0, signal.SIGKILL)  # With its DataLoader's workers.


torch.Tensor.backward = keep_the_loss
register_optimizer_step_post_hook(count)
runpy.run_path(script, run_name="__main__")
