"""The tests' own fork servers. If they were passed over, all would pass, and take twice as long."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import gputui, tiny

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the servers"),
    pytest.mark.forks("gputui", "torch"),
]

NOTES_A_FORK = """
import re, sys
if hasattr(sys, "is_a_fork"):
    print(*re.findall(r"run_module\\('([\\w.]+)'", sys.orig_argv[2]), file=open("forks", "a"))
"""
JOB = """
import atexit, os, sys, torch
atexit.register(print, "left", file=open("unclosed", "w"))
print(__name__, sys.argv, sys.path[0], os.getcwd(), os.environ["MINE"], sys.stdin.read())
exec(sys.argv[1])
"""


def test_the_viewer_the_recorder_and_the_worker_are_forks(importable):
    importable("sitecustomize", NOTES_A_FORK)
    gputui(*tiny(2))
    assert Path("forks").read_text().split() == ["gputui", "gputui.recorder", "gputui.worker"]


@pytest.mark.parametrize(
    ("ending", "code", "left"),
    [("exit(7)", 7, "left\n"), ("1 / 0", 1, "left\n"), ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "")],
)
def test_a_fork_starts_and_ends_as_a_new_python_does(tmp_path, monkeypatch, ending, code, left):
    monkeypatch.setenv("MINE", "mine")
    Path("job.py").write_text(JOB)
    command = [sys.executable, "-u", "job.py", ending]
    done = subprocess.run(command, input="typed", capture_output=True, text=True, check=False)
    assert done.stdout == f"__main__ {command[2:]} {tmp_path} {tmp_path} mine typed\n"
    assert (done.returncode, Path("unclosed").read_text()) == (code, left)
