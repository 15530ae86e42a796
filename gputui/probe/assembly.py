"""Puts the probe together: the core, the integrations, the observers, and any speed-ups and pacing."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from gputui.probe.core.hooks import Hooks
from gputui.probe.core.loop import Loop
from gputui.probe.core.recording import Recording
from gputui.probe.core.steps.tracker import WARMUP_STEPS
from gputui.probe.integrations import table as integrations
from gputui.probe.observers.table import OBSERVERS, PACER
from gputui.protocol import variables
from gputui.protocol.failures import one_line
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.protocol.trials import TrialOptions

if TYPE_CHECKING:
    from gputui.speedups.applier import Applier


def assemble(recording: Recording) -> Hooks:
    loop = Loop(recording)
    hooks = Hooks(loop)
    hooks.attach()
    recording.loop = loop
    recording.watch_children()
    loop.watch_output()
    integrations.install(loop)
    for feature in OBSERVERS:
        loop.observers.load(feature)
    wanted = list(filter(None, os.environ.get(variables.SPEEDUPS, "").split(",")))
    is_a_trial = variables.TRIAL in os.environ
    options = TrialOptions.decoded(os.environ[variables.TRIAL]) if is_a_trial else TrialOptions()
    applier = start_speedups(recording, wanted) if wanted or options.pace else None
    if applier and options.pace:
        loop.observers.load(PACER, options.pace, options.folder, loop.observers.want_only_losses)
    recording.ready_at = time.perf_counter()
    return hooks


def start_speedups(recording: Recording, names: Sequence[str]) -> Applier | None:
    notice, facts = partial(recording.guard, recording.notice), partial(recording.guard, recording.facts)
    try:
        from gputui.speedups.start import start
        from gputui.speedups.switchboard import WatchedJob

        untimed = partial(recording.guard, _leave_step_untimed, recording)
        return start(names, WatchedJob(notice, facts, lambda: recording.steps_made, untimed))
    except Exception as error:
        notice(Topic.SPEEDUP_NOT_APPLIED, f"No speed-up can be applied with this torch: {one_line(error)}.")
        return None


def _leave_step_untimed(recording: Recording) -> None:
    if tracker := recording.tracker:
        recording.loop.leave_fast_path()
        # A later warm-up step would pass for the start of another model.
        tracker.values[StepSeries.WARMUP if recording.steps_made < WARMUP_STEPS else StepSeries.PROFILED] = 1
