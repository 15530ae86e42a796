"""Sends what holds a GPU's memory: after each optimizer's first update, and when it runs out."""

from __future__ import annotations

from torch.optim import Optimizer

from gputui.probe.core.observer import NEVER, Observer, ObserverContext
from gputui.torch_tools import memory

_MOST_SCANS = 4


class MemoryWatch(Observer):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        self._measured: set[int] = set()
        """The ids of the optimizers."""
        memory.report_shortages(self.recording.send_at_once)

    def next_needed_step(self) -> int:
        return NEVER

    def update_ended(self, optimizer: Optimizer, skipped: bool) -> None:
        """By now the optimizer has made its state, and the gradients are still there."""
        gpu, is_new = self.recording.gpu, id(optimizer) not in self._measured
        if gpu and is_new and len(self._measured) < _MOST_SCANS and not (skipped or self.script.only_losses):
            self._measured.add(id(optimizer))
            self.recording.facts(memory.held_facts(gpu))

    def training_ended(self, device_is_idle: bool) -> None:
        self._measured.clear()
