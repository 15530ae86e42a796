"""The fixtures that all tests share."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from functools import cache

import pytest

from gputui.recorder.warm import WARM_WORKER
from gputui.runs import store
from support import forks
from support.commands import SCRIPTS
from support.processes import wait_for
from support.terminal import PseudoTerminal

LONGEST_FILES = ["tune", "speedups", "walks", "guard", "warm", "random_keys", "stopping", "generated_loops"]


@cache
def has_cuda():
    code = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@cache
def hub_refusal():
    from gputui.workloads import hub

    name = "openai-community/gpt2"
    return None if hub.cached_folder(name) else hub.refusal(name, patience_s=60)


def pytest_configure():
    # Or Inductor tries out each vector instruction set of the CPU, which takes as long as compiling a model.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    # Under nohup, every child would inherit an ignored SIGHUP and look detached. None inherits a handler.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_modifyitems(items):
    """A long file that started late would leave the other processes idle."""
    places = {f"end_to_end/test_{name}.py": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(f"{item.path.parent.name}/{item.path.name}", len(places)))


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through all of torch.


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and hub_refusal():
        pytest.skip(f"needs a model: {hub_refusal()}")
    if item.get_closest_marker("gpu") and not has_cuda():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has its own runs, and leaves none of them going."""
    home = tmp_path / "home"
    monkeypatch.setenv("GPUTUI_HOME", str(home))
    monkeypatch.setenv("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
    monkeypatch.setenv("GPUTUI_COLD", "1")  # Or each test of a screen would import torch.
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)
    yield home
    monkeypatch.setenv("GPUTUI_HOME", str(home))
    live = [folder for folder in store.scan()[0] if folder.is_live() and folder.recorder_log.exists()]
    for folder in live:
        folder.request_stop()
    wait_for(lambda: not any(folder.is_live() for folder in live))


@pytest.fixture(scope="session")
def fork_servers(tmp_path_factory):
    servers = forks.ForkServers(tmp_path_factory.mktemp("forks"))
    yield servers
    servers.stop()


@pytest.fixture(autouse=True)
def forked(request, fork_servers, monkeypatch):
    """Gives a test's Pythons the fork servers that its `forks` marker names."""
    marker = request.node.get_closest_marker("forks")
    if marker and marker.args:
        if str(forks.STARTUP) not in os.environ.get("PYTHONPATH", ""):
            monkeypatch.setenv("PYTHONPATH", str(forks.STARTUP), prepend=os.pathsep)
        for word in marker.args:
            variable, server = forks.USES[word]
            monkeypatch.setenv(variable, fork_servers.address_of(server))


@pytest.fixture
def warm_worker(monkeypatch):
    """Lets the test have a warm worker, as a user does."""
    monkeypatch.delenv("GPUTUI_COLD")
    yield
    WARM_WORKER.stop()


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """Makes a module that the subprocesses of a test can import. They get scripts/pacing.py too."""
    folder = tmp_path / "importable"
    folder.mkdir()
    shutil.copy(SCRIPTS / "pacing.py", folder)
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    )
    return lambda name, source: (folder / f"{name}.py").write_text(source)


@pytest.fixture
def plant(importable):
    """Runs code in the worker before its `step`th optimizer update, where `weights` are the parameters."""

    def plant(code, step=1, rank=0):
        body = textwrap.indent(textwrap.dedent(code), " " * 12)
        importable(
            "sitecustomize",
            f"""
import os, signal, sys, time
from pacing import wait_until_recorded, wait_for_file
if any("gputui.worker" in word for word in sys.orig_argv[:3]) and os.environ.get("RANK", "0") == "{rank}":
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    calls = 0
    def hook(optimizer, args, kwargs):
        global calls
        calls += 1
        weights = optimizer.param_groups[0]["params"]
        if calls == {step}:
{body}
    register_optimizer_step_pre_hook(hook)
""",
        )

    return plant


@pytest.fixture
def terminal():
    terminal = PseudoTerminal()
    yield terminal
    terminal.hang_up()
