"""Gradients that are clipped while they still carry a GradScaler's factor."""

from __future__ import annotations

from typing import Any

from gputui.probe.inspection.mistakes import Mistakes
from gputui.protocol import frames

_SCALED_LIMIT = 1000
"""A limit this large has been multiplied by the scale, which is right too, or only measures the norm."""


class Clipping:
    def __init__(self, mistakes: Mistakes) -> None:
        self.is_suspect = False
        """Whether the gradients of the latest pass were clipped before any was unscaled."""
        self._mistakes = mistakes
        self._line: frames.Frame | None = None

    def clipped(self, scaler: Any, limit: Any) -> None:
        if not isinstance(limit, (int, float)) or limit >= _SCALED_LIMIT or scaler._init_scale == 1:
            return
        if all(state["stage"].name == "READY" for state in scaler._per_optimizer_states.values()):
            self.is_suspect, self._line = True, frames.current_users()

    def scaler_stepped(self) -> None:
        """Only now is it sure that the scaler divides them, and that the script has not done so by hand."""
        if self.is_suspect:
            self.is_suspect = False
            self._mistakes.add("clip_before_unscale", self._line)
