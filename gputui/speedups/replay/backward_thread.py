"""Runs a script's backward passes on its own thread while they are replayed, as they always run on a CPU.

torch hands each to a thread of the device's. Waking that, and being woken by it, takes longer than a replay.
"""

from __future__ import annotations

from typing import Any

import torch

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.switchboard import Switchboard
from gputui.torch_tools.patching import AnyFunction, is_traced


def on_the_scripts_thread(board: Switchboard, original: AnyFunction) -> AnyFunction:
    """Wraps the function by which torch starts a backward pass."""

    def run_backward(*arguments: Any, **options: Any) -> Any:
        if is_traced() or SpeedUp.REPLAY not in board.in_use or SpeedUp.REPLAY in board.paused:
            return original(*arguments, **options)
        with torch.autograd.set_multithreading_enabled(False):
            return original(*arguments, **options)

    return run_backward
