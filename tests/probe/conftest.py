"""These tests run the probe inside the test's own process, and read the records that it writes."""

import threading
import traceback

import pytest
import torch

from gputui.protocol import variables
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
