"""The chart of the losses in `tune`."""

import numpy as np
import pytest

from gputui.analysis.tuning.measurement import BASELINE, Measurement
from gputui.config import presets, resolve
from gputui.protocol.speedups import SpeedUp
from gputui.report.panels import tuning
from gputui.report.panels.panel import View
from gputui.trials.tune.tuner import Tuner


@pytest.mark.parametrize(
    ("baselines", "faster", "end"),
    [([1300, 400], 600, 600), ([400], 600, 400), ([400], 100, 400)],
)
def test_it_ends_with_its_longest_curve_or_where_no_baseline_has_been(baselines, faster, end):
    tuner = Tuner(resolve.resolve(presets.of_command(["python", "train.py"])), may_go_unconfined=True)
    tuner.finished += [Measurement(changes=BASELINE, losses=np.ones(steps)) for steps in baselines]
    tuner.finished.append(Measurement(changes=frozenset({SpeedUp.REPLAY}), losses=np.ones(faster)))
    assert tuning.losses(tuner, View()).panel.chart.x_range == (0, end)
