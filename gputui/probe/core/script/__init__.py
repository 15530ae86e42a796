"""What the probe knows of a script: its optimizers, its loaders, its ranks, and how it trains."""

from __future__ import annotations

from gputui.probe.core.script.batches import Batches
from gputui.probe.core.script.early_steps import EarlySteps
from gputui.probe.core.script.layout import Layout
from gputui.probe.core.script.module_calls import ModuleCalls
from gputui.probe.core.script.optimizers import Optimizers


class Script:
    """The core writes it, and the observers read it."""

    def __init__(self) -> None:
        self.optimizers = Optimizers()
        self.batches = Batches()
        self.layout = Layout()
        self.module_calls = ModuleCalls()
        self.early_steps = EarlySteps(self.optimizers)
        self.compiles = False
        """Whether it has used Dynamo."""
        self.saw_update = False
        """Whether an optimizer's hook has fired. Until then, a changed weight shows an update."""
        self.overdue_after = 2
        """More passes than this with no update are not its usual accumulation."""
        self.thread: int | None = None
        """The thread of the latest pass."""
        self.several_threads = False
        self.only_losses = False
        """Whether the event `only_losses_wanted` has come."""
