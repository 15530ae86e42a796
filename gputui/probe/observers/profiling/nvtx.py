"""NVTX ranges, for Nsight: the loop, each step in it, and the phases of each step."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from gputui.probe.observers.profiling.tool import Unavailable
from gputui.probe.observers.profiling.torch_tool import TorchProfilerTool
from gputui.protocol.requests import ProfileOptions

_LOOP, _STEP, _PHASE = range(3)


class NvtxRanges(TorchProfilerTool):
    kind = "nvtx"

    def __init__(self, device: torch.device | None, options: ProfileOptions) -> None:
        super().__init__(device, options)
        if not self._on_cuda:
            raise Unavailable("NVTX ranges need a CUDA device")
        self._nvtx = torch.cuda.nvtx
        self._per_operator = torch.autograd.profiler.emit_nvtx() if options["operators"] else None
        self._undo = ExitStack()
        self._depth = 0
        self._phase = ""

    def record(self, step: int) -> None:
        if self._per_operator:
            with self._taking_torchs_profiler():
                self._undo.enter_context(self._per_operator)
        self._open(_LOOP, "loop")
        self.next_step(step)

    def next_step(self, step: int) -> None:
        self._open(_STEP, f"step {step}")

    def begin(self, phase: str) -> None:
        if self._depth > _STEP and phase != self._phase:
            self._open(_PHASE, phase)

    def stop(self) -> None:
        self._open(_LOOP, "")
        self.holds_torchs_profiler = False
        self._undo.close()

    def _open(self, level: int, name: str) -> None:
        """Closes the ranges at this level and below it, and opens a new one if it has a name."""
        self._phase = name if level == _PHASE else ""
        while self._depth > level:
            self._nvtx.range_pop()
            self._depth -= 1
        if name:
            self._nvtx.range_push(name)
            self._depth += 1
