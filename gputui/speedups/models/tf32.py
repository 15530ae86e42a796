"""The check of tf32. The switch itself is for the whole process, and switches.py has already set it."""

from __future__ import annotations

import torch

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.check.values import Flat
from gputui.speedups.models.change import ModelChange


class Tf32(ModelChange):
    speedup = SpeedUp.TF32
    may_draw_otherwise = lowers_the_precision = True
    _is_on = True

    def why_not(self, inputs: Flat) -> str | None:
        if self.subject.footprint.runs_compiled_code:
            return "checking it would compile the model again"
        return None if self.speedup in self.subject.board.in_use else "it does not apply to this model"

    def switch(self, is_on: bool) -> None:
        if is_on != self._is_on:
            self._is_on = is_on
            torch.set_float32_matmul_precision("high" if is_on else "highest")
