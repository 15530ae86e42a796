"""Every Python of an end-to-end test gets the sitecustomize of support/forks, and so starts sooner."""

import os

import pytest

from support import forks


@pytest.fixture(scope="module", autouse=True)
def quick_starts():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", str(forks.STARTUP), prepend=os.pathsep)
        yield
