"""Tells the probe what the speed-ups do behind a script's back, so that neither needs to know the other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from types import FrameType

from torch.nn import Module

from gputui.torch_tools.patching import never_compiled

Echo = Callable[[], object]


class OwnWork:
    def __init__(self) -> None:
        self.count = 0
        """It grows with each extra pass and each replay. A call during which it grows cannot be measured."""
        self.thread: int | None = None
        """The one that is running an extra pass, which is no part of the script's training."""
        self.times_plain_steps = False
        """Following each module's call would slow these steps only, and so flatter the gain."""
        self.echoes: list[Echo] | None = None
        """During a capture, a hook adds to these what is to be done in its place at each replay."""
        self.wrapped_call: Callable[[Module, FrameType, bool], None] | None = None
        """Is told of each call of a module that a speed-up has wrapped, and whether it is replayed."""

    @never_compiled
    def is_under_way(self) -> bool:
        return self.thread is not None and self.thread == get_ident()

    @contextmanager
    def extra_pass(self) -> Iterator[None]:
        outer, self.thread = self.thread, get_ident()
        self.count += 1
        try:
            yield
        finally:
            self.thread = outer


own_work = OwnWork()
