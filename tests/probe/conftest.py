"""These tests run the probe inside the test's own process, and read the records that it writes."""

import threading
import traceback

import pytest
import torch

from gputui.protocol import variables
from gputui.speedups.applier import Applier
from gputui.speedups.models import forward_wrapper
from gputui.speedups.switchboard import WatchedJob
from support.host_graphs import use_host_graphs
from support.in_process import WatchedProcess
from support.loading import job as job


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Whatever the test trains is watched. `probe.finish()` gives what was recorded."""
    monkeypatch.setenv(variables.PIPE, str(tmp_path / "records"))
    # The probe replaces these two for good.
    monkeypatch.setattr(traceback, "print_exc", traceback.print_exc)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    process = WatchedProcess(tmp_path / "records")
    yield process
    process.detach()


@pytest.fixture
def notices():
    return []


@pytest.fixture
def apply(notices):
    """Applies speed-ups to whatever the test trains from then on, and gives their applier."""
    appliers = []

    def apply(*wanted, job=None):
        job = job or WatchedJob(lambda topic, text: notices.append(text), lambda facts: None, lambda: 0)
        appliers.append(Applier(list(wanted), job, times_the_job=False))
        appliers[-1].install()
        return appliers[-1]

    yield apply
    for applier in appliers:
        applier.patches.undo()


@pytest.fixture
def host_graphs(monkeypatch):
    use_host_graphs(monkeypatch.setattr)


@pytest.fixture
def replayed(monkeypatch):
    """The class of the module, and the shape of the graph's first input, for each replayed call."""
    calls, call = [], forward_wrapper.replay

    def noting(graphed, tensors):
        calls.append((type(graphed.watch.modules[0]).__name__, tuple(graphed._inputs[0].shape)))
        return call(graphed, tensors)

    monkeypatch.setattr(forward_wrapper, "replay", noting)
    return calls
