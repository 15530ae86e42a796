"""The checks of tf32 and cudnn_benchmark. They are for the whole process, and switches.py has set them."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch.backends import cudnn

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.check.values import Flat
from gputui.speedups.models.change import ModelChange
from gputui.torch_tools.device import uses_tf32


class _ProcessSwitch(ModelChange):
    plain: ClassVar[Any]
    """The setting to compare with, and to go on with if they differ."""
    set_aside: ClassVar[Any] = None
    """While it is off, the setting that it had. All models share it."""

    def why_not(self, inputs: Flat) -> str | None:
        return None if self.speedup in self.subject.board.in_use else "it does not apply to this model"

    def switch(self, is_on: bool) -> None:
        kind = type(self)
        if is_on and kind.set_aside is not None:
            self._exchange(kind.set_aside)
            kind.set_aside = None
        elif not is_on and kind.set_aside is None:
            kind.set_aside = self._exchange(self.plain)

    def _exchange(self, setting: Any) -> Any:
        """Gives the setting that this one replaces."""
        raise NotImplementedError


class Tf32(_ProcessSwitch):
    speedup, plain = SpeedUp.TF32, "highest"
    may_draw_otherwise = lowers_the_precision = True

    def why_not(self, inputs: Flat) -> str | None:
        if self.subject.footprint.runs_compiled_code:
            return "checking it would compile the model again"
        return super().why_not(inputs)

    def _exchange(self, setting: str) -> str:
        before = "high" if uses_tf32() else "highest"
        torch.set_float32_matmul_precision(setting)
        return before


class CudnnBenchmark(_ProcessSwitch):
    """torch keeps the algorithm that it has timed, even with `benchmark` off. `deterministic` has its own."""

    speedup, plain = SpeedUp.CUDNN_BENCHMARK, (False, True)

    def leave_unchecked(self) -> None:
        self.switch(False)
        cudnn.deterministic = self.set_aside[1]

    def _exchange(self, setting: tuple[bool, bool]) -> tuple[bool, bool]:
        before = cudnn.benchmark, cudnn.deterministic
        cudnn.benchmark, cudnn.deterministic = setting
        return before
