"""A job that gputui has not started. Halfway it writes its id to `pid`, and waits for the file `go on`.

Its arguments: how it logs, and how it goes wrong.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

way, fault = [*sys.argv[1:], ""][:2]
if way == "child":
    sys.exit(subprocess.call([sys.executable, __file__, "print", "as_a_child"]))
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT):
    signal.signal(number, lambda *_: Path("signalled").touch())
if way == "deleted":
    os.remove("gone.log")
if way == "logging":
    os.mkdir("logs")
    logging.basicConfig(filename="logs/train.log", level=logging.INFO)
    Path("data.csv").write_text("step,loss\n" + "1,5\n" * 500)
    only_read = open("data.csv")  # noqa: SIM115
    Path("results.log").write_text("".join(f"step {step} loss 5\n" for step in range(500)))
    os.utime("results.log", (0, 0))
    of_an_earlier_job = open("results.log", "a")  # noqa: SIM115
if way == "tensorboard":
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter("runs/a")

if "resumed" in sys.argv:
    print("Resumed from last.pt (epoch 3, loss 0.521)", flush=True)
    Path("pid").write_text(str(os.getpid()))
    while not Path("go on").exists():
        time.sleep(0.05)

for step in range(1, 61):
    if way == "tensorboard" and step == 41 and "folds" in sys.argv:
        writer = SummaryWriter("runs/b")
    loss = float("nan") if (fault, step) == ("nan", 45) else round(10 / step, 3)
    if (fault, step) == ("stop_at_nan", 45):
        print("Loss is nan, stopping training")
        sys.exit(1)
    if "gan" in sys.argv and way == "tensorboard":
        writer.add_scalar("train/d_loss", 1 / step, step)
        writer.add_scalar("train/g_loss", loss, step)
        writer.flush()
    elif "gan" in sys.argv:
        print(f"[{step}/60] Loss_D: {1 / step:.4f} Loss_G: {loss:.4f}", flush=True)
    elif way == "tensorboard":
        writer.add_scalar("Loss/train", loss, step - 40 if step > 40 and "folds" in sys.argv else step)
        writer.flush()
    elif way == "logging":
        logging.info("step %d loss %s", step, loss)
    else:
        print(f"step {step} loss {loss}", flush=True)
    if step == 30:
        Path("pid").write_text(str(os.getppid() if fault == "as_a_child" else os.getpid()))
        while not Path("go on").exists():
            time.sleep(0.05)
    if (fault, step) == ("raise", 45):
        raise KeyError("mine")
    if (fault, step) == ("kill", 45):
        os.kill(os.getpid(), signal.SIGKILL)
