"""What the probe does only when it is asked to: applying speed-ups, and pacing a trial of `tune`."""

from __future__ import annotations

import os

from gputui.protocol import variables
from gputui.protocol.speedups import in_order
from gputui.protocol.trials import TrialOptions


def install() -> None:
    """Call it once torch has been imported."""
    wanted = in_order(os.environ.get(variables.SPEEDUPS, "").split(","))
    orders = (
        TrialOptions.decoded(os.environ[variables.TRIAL]) if variables.TRIAL in os.environ else TrialOptions()
    )
    if not (wanted or orders.pace):
        return
    from gputui.probe.speedups.applier import Applier

    applier = Applier(wanted)
    applier.install()
    if orders.pace:
        from gputui.probe.pacing.pacer import Pacer

        Pacer(orders.pace, orders.folder, applier).install()
