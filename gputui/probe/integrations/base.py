"""What an integration is given, beside its library's module."""

from __future__ import annotations

from functools import partial
from typing import Any

from gputui.probe.core import logged, output
from gputui.probe.core.loop import Loop
from gputui.protocol.reporters import Reporter
from gputui.protocol.series import Phase
from gputui.torch_tools.patching import AnyFunction, Patches, never_compiled


class Probe:
    def __init__(self, loop: Loop, patches: Patches) -> None:
        self.loop, self.patches = loop, patches
        self.recording, self.layout = loop.recording, loop.script.layout

    def take(self, reporter: Reporter, values: object) -> None:
        """Records the numbers in a mapping as the script's own metrics."""
        logged.take(self.recording, reporter, values)

    def mute(self, owner: object, name: str) -> None:
        """Has nothing taken that is logged or printed inside a function. Listen to it only after this."""

        def make(original: AnyFunction) -> AnyFunction:
            def call(*arguments: Any, **options: Any) -> Any:
                with output.passing_on():
                    return original(*arguments, **options)

            return call

        self.patches.wrap(owner, name, make)

    def time_as(self, phase: Phase, owner: object, *names: str) -> None:
        for name in names:
            self.patches.wrap(owner, name, partial(self.timed, phase))

    def timed(self, phase: Phase, original: AnyFunction) -> AnyFunction:
        """A function that gives the time of each of its calls to a phase."""
        pauses, run = self.loop.pauses, self.patches.run

        @never_compiled
        def call(*arguments: Any, **options: Any) -> Any:
            pause = run(pauses.begin)
            try:
                return original(*arguments, **options)
            finally:
                run(pauses.end, pause, phase)

        return call
