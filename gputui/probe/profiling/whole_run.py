"""The profilers that wait for a fault. They start with the process, as the fault may come in step 1."""

from __future__ import annotations

import os

import torch

from gputui.probe.profiling.tool import Tool
from gputui.probe.sender import Send, profile_options
from gputui.protocol import frames
from gputui.protocol.requests import ProfileOptions

_TORCH = os.path.dirname(torch.__file__) + os.sep


class Vigil(Tool):
    running: Vigil | None = None

    def __init__(self, options: ProfileOptions, send: Send) -> None:
        super().__init__(None, options)
        self.step = 1
        """The step under way."""
        self._send = send

    def after_fork(self) -> None:
        """A child that is forked before any training may be the one that trains."""
        if self.step > 1:
            self.stop()

    def run_ends(self) -> None:
        """Sends what it has not sent yet. It goes on, as another model may be trained next."""


def start(send: Send) -> None:
    """Starts the one that the run asks for."""
    options = profile_options()
    if options["kind"] == "nan":
        from gputui.probe.profiling.first_nan import FirstNan

        Vigil.running = FirstNan(options, send)
    else:
        from gputui.probe.profiling.allocations import Allocations

        Vigil.running = Allocations(options, send)
    os.register_at_fork(after_in_child=Vigil.running.after_fork)


def is_model_code(file: str) -> bool:
    """Whether it is the user's code or a library's, as opposed to torch's own or the probe's."""
    return not (file.startswith((_TORCH, "<")) or frames.is_probes(file))
