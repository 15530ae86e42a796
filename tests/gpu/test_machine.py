"""The warm worker, the machine's jobs and several ranks, on a real card."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gputui.hardware.gpus import find_gpus
from gputui.runs import store
from support.commands import findings_of, sets, statuses, verdict_of
from support.processes import wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

JOB = """
import pathlib, torch
held = torch.empty(2 * 10**9, dtype=torch.uint8, device="cuda")
model = torch.nn.Linear(4096, 4096).cuda()
optimizer = torch.optim.SGD(model.parameters(), 1e-2)
loader = torch.utils.data.DataLoader(range(10**7), num_workers=2)
for step, _ in enumerate(loader, 1):
    loss = model(torch.randn(8192, 4096, device="cuda")).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    print(f"step {step} loss {loss.item():.5f}", flush=True)
    if pathlib.Path("enough").exists():
        break
"""


def test_the_warm_worker_stays_off_the_card_and_its_forks_train_on_it(terminal, warm_worker):
    (card,) = find_gpus().cards
    terminal.start(size=(160, 45))
    terminal.expect("Presets")
    terminal.press("\x1b[B", "enter")
    terminal.expect("✓ PASS", "Checks")
    terminal.press("r")
    wait_for(lambda: len(runs := store.scan()[0]) == 2 and runs[0].stored_verdict())
    verdicts = [folder.stored_verdict() for folder in store.scan()[0]]
    assert [(one.name, one.passed) for one in verdicts] == [("qwen-smoke", True)] * 2
    assert verdicts[0].metrics.warm_start
    children = psutil.Process(terminal.shell_pid).children(recursive=True)  # The recorder may be a zombie.
    assert "worker.warm" in str([child.as_dict(["cmdline"]) for child in children])
    wait_for(lambda: card.processes() == [], timeout=10)


def test_a_job_on_the_card_is_listed_and_watched_to_its_end(terminal):
    Path("job.py").write_text(JOB)
    with open("job.log", "w") as log, subprocess.Popen([sys.executable, "job.py"], stdout=log) as job:
        try:
            wait_for(lambda: "step 20 " in Path("job.log").read_text())
            terminal.start(size=(120, 36))
            print(screen := terminal.expect("Jobs on the GPUs: 1", "job.py", timeout=30))
            assert re.search(rf" {job.pid} .* [2-4]\.\d\d GB ", screen)
            terminal.press("j", "enter")
            print(terminal.expect(f"process {job.pid}", "Loss", "whole device", "SM", "RAM", timeout=30))
        finally:
            Path("enough").touch()
    print(terminal.expect("cannot know its exit code", timeout=30))
    metrics = verdict_of("show", "last")["metrics"]
    assert (job.returncode, metrics["steps"]) == (0, len(Path("job.log").read_text().splitlines()))


def test_two_ranks_check_one_card_together():
    verdict = verdict_of("--preset", "gpu-check", "--nproc", "2", *sets(steps=20), code=0)
    print(verdict["headline"], verdict["metrics"]["cards"])
    assert verdict["headline"].startswith("The 2 ranks that share")
    assert [statuses(verdict)[name] for name in ("products", "all_reduce", "burst")] == [
        "pass",
        "pass",
        "skip",
    ]
    assert not findings_of(verdict)
