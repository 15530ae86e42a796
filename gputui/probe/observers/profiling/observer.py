"""Starts a profiler that covers the whole run, and has any other give way to the script's own."""

from __future__ import annotations

from gputui.probe.core.observer import Observer, ObserverContext
from gputui.probe.observers.profiling import schedule
from gputui.probe.transport.sender import profile_options
from gputui.protocol.requests import WHOLE_RUN_KINDS
from gputui.torch_tools.profiler_lock import TorchProfiler, share_with_the_script


class ProfilerHooks(Observer):
    def __init__(self, context: ObserverContext) -> None:
        super().__init__(context)
        share_with_the_script(self.patches, self._give_way)
        if profile_options().get("kind") in WHOLE_RUN_KINDS:
            schedule.start_whole_run_tool(self.recording.send_at_once)

    def _give_way(self) -> None:
        clock = self.recording.tracker.clock if self.recording.tracker else None
        if clock and clock.profiler and not TorchProfiler.ours_is_starting:
            clock.profiler.give_way()
