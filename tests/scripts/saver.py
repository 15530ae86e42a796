"""A job that saves when it is asked to end. Its save goes on until the file `finish` exists.

saver.py sigterm|interrupt|sigusr1|stubborn [DEVICE] [EXIT_CODE]   with a device, it trains there
"""

import os
import signal
import sys
import time
from pathlib import Path

from pacing import wait_for_file

style, device, code = (*sys.argv[1:], None, None)[:3]
rank = os.environ.get("RANK", "")
asked = []


def save():
    with open(f"checkpoint{rank}", "a") as file:
        print("begun", *asked, file=file, flush=True)
        wait_for_file("finish")
        if device:
            assert all(worker.is_alive() for worker in batches._workers)
        print("complete", *asked, file=file)


def note(number, frame):
    asked.append(signal.Signals(number).name)


if device:
    import torch

    held = torch.ones(2**20 if device == "cpu" else 2**29, device=device)
    weight = torch.ones(1, device=device, requires_grad=True)
    batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=2))
if style == "stubborn":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
elif style != "interrupt":
    signal.signal(getattr(signal, style.upper()), note)

try:
    for step in range(1, 10**9):
        if device:
            next(batches)
            (weight / step).sum().backward()
        else:
            print(f"step {step} loss: {1 / step:.6f}")
        if step == 5:
            Path(f"ready{rank}").write_text(str(os.getpid()))
        time.sleep(0.02)
        if asked:
            break
except KeyboardInterrupt:
    asked.append("KeyboardInterrupt")
save()
sys.exit(int(code or 0))
