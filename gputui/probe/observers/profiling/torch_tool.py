"""What the profilers that need torch share."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gputui.probe.observers.profiling.tool import SCRIPTS_OWN, Tool, Unavailable
from gputui.probe.transport.sender import Send
from gputui.protocol import frames
from gputui.protocol.notices import Topic
from gputui.protocol.requests import ProfileOptions
from gputui.torch_private.profiling import stop_recording_operators
from gputui.torch_tools.profiler_lock import TorchProfiler

_TORCH = os.path.dirname(torch.__file__) + os.sep


class TorchProfilerTool(Tool):
    """One that uses torch's own profiler, of which there is only one."""

    def after_fork(self) -> None:
        if self.holds_torchs_profiler:
            # Stopping the profiler itself would call into CUDA, which a forked child must not.
            stop_recording_operators()

    @contextmanager
    def _taking_torchs_profiler(self) -> Iterator[None]:
        if TorchProfiler.held_by_script:
            raise Unavailable(SCRIPTS_OWN)
        TorchProfiler.ours_is_starting = True
        try:
            yield
            self.holds_torchs_profiler = True
        finally:
            TorchProfiler.ours_is_starting = False


class WholeRunTool(Tool):
    """One that waits for a fault. It starts with the process, as the fault may come in step 1."""

    def __init__(self, options: ProfileOptions, send: Send) -> None:
        super().__init__(None, options)
        self.step = 1
        """The step under way."""
        self._send = send

    def next_step(self, step: int) -> None:
        self.step = step

    def after_fork(self) -> None:
        """A child that is forked before any training may be the one that trains."""
        if self.step > 1:
            self.stop()

    def _say_why_not(self, why: str) -> None:
        self._send("notice", topic=Topic.NO_PROFILE, text=f"There is no {self.kind} profile: {why}.")


def is_model_code(file: str) -> bool:
    """Whether it is the user's code or a library's, as opposed to torch's own or the probe's."""
    return not (file.startswith((_TORCH, "<")) or frames.is_probes(file))
