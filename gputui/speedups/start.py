"""Starts this process's one applier, for `gputui run --speedups` and for `gputui.speed_up`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from gputui.protocol import variables
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.speedups import AUTO, in_order
from gputui.speedups.applier import Applier
from gputui.speedups.switchboard import WatchedJob
from gputui.torch_tools.process import rank_and_size

_applier: Applier | None = None


def start(names: Sequence[str], job: WatchedJob | None = None) -> Applier:
    """With no `job`, what happens is printed. Names that come later are added to the first."""
    global _applier
    wanted, is_auto = in_order(names), AUTO in names
    if _applier is not None:
        wanted += _applier.board.named
        is_auto = is_auto or _applier.board.is_auto
        if _applier.chooser.steps or (set(wanted), is_auto) == (_applier.board.named, _applier.board.is_auto):
            return _applier
        _applier.patches.undo()
    if job is None:
        job = WatchedJob(
            _print_notice,
            _PrintedFacts(),
            lambda: _applier.chooser.steps if _applier else 0,
            counts_steps=False,
        )
    _applier = Applier(
        wanted, job, is_auto=is_auto, times_the_job=variables.TRIAL not in os.environ or is_auto
    )
    _applier.install()
    return _applier


def applier() -> Applier:
    """The one that has been started. Until a script trains, its call of `speed_up` may replace it."""
    assert _applier
    return _applier


def _print_notice(topic: Topic, text: str) -> None:
    if sys.stderr and not rank_and_size()[0]:
        print(f"gputui: {text}", file=sys.stderr)


class _PrintedFacts:
    def __init__(self) -> None:
        self._names: list[str] = []
        self._has_said_the_gain = False

    def __call__(self, facts: Facts) -> None:
        if facts.speedups is not None:
            for name in (name for name in facts.speedups if name not in self._names):
                _print_notice(Topic.SPEEDUP_NOT_APPLIED, f"{name} is in use.")
            self._names = facts.speedups
        if facts.plain_step_ms and facts.sped_up_step_ms and not self._has_said_the_gain:
            self._has_said_the_gain = True
            times = f"{facts.plain_step_ms:,.4g} to {facts.sped_up_step_ms:,.4g} ms a step"
            gain = facts.plain_step_ms / facts.sped_up_step_ms
            _print_notice(
                Topic.SPEEDUP_NOT_APPLIED,
                f"{gain:.2f} times as fast, from {times}, with {', '.join(self._names)}.",
            )
