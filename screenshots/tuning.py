"""The recorded tuning that the README shows. To record another: python screenshots/tuning.py -- COMMAND..."""

import sys
import time
from pathlib import Path

import msgspec
import numpy as np

from gputui.analysis.tuning.measurement import Measurement
from gputui.config import presets, resolve
from gputui.protocol.speedups import in_order
from gputui.trials.tune.result import TuneResult
from gputui.trials.tune.tuner import Tuner

FILE = Path(__file__).with_suffix(".json")


class Recording(msgspec.Struct):
    command: list[str]
    budget_s: float
    result: TuneResult
    losses: list[list[float]]
    """Those of each of the result's trials."""


class RecordedTuner(Tuner):
    """A tuner as it was when it had ended."""

    def __init__(self) -> None:
        self._recording = recording = msgspec.json.decode(FILE.read_bytes(), type=Recording)
        super().__init__(resolve.resolve(presets.of_command(recording.command)), budget_s=recording.budget_s)
        self.done = True
        for trial, losses in zip(recording.result.trials, recording.losses, strict=True):
            figures = {
                "usual_ms": trial.step_ms or 0,
                "chose": trial.chose,
                "failure": trial.failure,
                "losses": np.array(losses),
            }
            self.finished.append(Measurement(changes=frozenset(in_order(trial.speedups)), **figures))

    @property
    def elapsed_s(self) -> float:
        return self._recording.result.duration_s

    @property
    def result(self) -> TuneResult:
        return self._recording.result


def record(command: list[str]) -> None:
    tuner = Tuner(resolve.resolve(presets.of_command(command)))
    while not tuner.done:
        tuner.poll()
        time.sleep(0.05)
    losses = [
        [float(f"{loss:.5g}") for loss in one.losses[np.isfinite(one.losses)]] for one in tuner.finished
    ]
    FILE.write_bytes(
        msgspec.json.encode(Recording(command, tuner.budget.total_s, tuner.result, losses)) + b"\n"
    )


if __name__ == "__main__":
    record(sys.argv[sys.argv.index("--") + 1 :])
