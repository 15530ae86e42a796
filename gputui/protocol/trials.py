"""What passes between a trial of `tune` or `fit` and the process that has started it.

Every trial runs under the guard. One of `tune` also has a pace, and signals with files in its run folder:

1. It warms up, makes WAITING, and stands still until GO is there.
2. If it chooses its own speed-ups, it does that, and writes the steps of its weighing into CHOSEN.
3. It makes its timed steps, until ENOUGH is there, and writes its REPORT.
4. If its pace says so, it profiles some more steps, and adds that to the report.
5. It makes FINISHED, and stands still until it is killed.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from gputui.protocol.speedups import SpeedUp

WAITING, GO, CHOSEN = "trial.waiting", "trial.go", "trial.chosen"
ENOUGH, REPORT, FINISHED = "trial.enough", "trial.json", "trial.finished"
WARM_STEPS = 5
"""Enough to compile. A later step that captures a CUDA graph is marked, and not timed."""
LONGEST_WEIGHING_S = 60.0


class Choosing(NamedTuple):
    """The orders of a trial that chooses its own speed-ups, beside those that it is given by name."""

    among: list[SpeedUp]
    """Those of `auto` that it may take."""
    weighs: list[SpeedUp]
    has_pauses: bool = False
    """Whether the job spends time between its steps, as in evaluations."""
    within_s: float | None = None
    """It stops weighing so long after its start."""
    weighing_s: float = LONGEST_WEIGHING_S
    """Or when that has taken so long."""


class Pace(NamedTuple):
    steady_s: float
    """It goes on until its steps have been steady for so long."""
    most_s: float
    """Of its turn, whatever is still missing."""
    least_s: float = 0
    steps: int = 0
    """It makes at least so many."""
    slow_steps: int = 0
    """The job's slow start lasts so many, which are not timed."""
    pauses: int = 0
    """It makes at least so many, such as evaluations or starts of an epoch."""
    period: int = 0
    """A pause is known to come after each so many steps, even if the probe does not see it."""
    is_first: bool = False
    draw: int = 0
    """All trials start from the same weights. Those of one draw also get the same random numbers after."""
    is_profiled: bool = False
    choosing: Choosing | None = None


class TrialOptions(NamedTuple):
    pace: Pace | None = None
    folder: str = ""
    """Its run folder."""
    is_confined: bool = True
    """False only where the kernel cannot confine it, and the user has accepted that."""
    caches: dict[str, str] = {}  # noqa: RUF012  A tuple's default, which nothing changes.
    """The folders of the caches that it may fill, by the variables that name them."""

    @property
    def is_sampled(self) -> bool:
        """Reading the machine slows a short step, so of the timed trials only the first has that done."""
        return self.pace is None or self.pace.is_first

    def encoded(self) -> str:
        return json.dumps(self)

    @classmethod
    def decoded(cls, text: str) -> TrialOptions:
        pace, *others = json.loads(text)
        if pace:
            *numbers, choosing = pace
            pace = Pace(*numbers)._replace(choosing=Choosing(*choosing) if choosing else None)
        return cls(pace, *others)


class TrialFolder:
    """Where a trial's own files lie, in the recorder's scratch folder. They go when it ends."""

    def __init__(self, scratch: str) -> None:
        scratch = os.path.realpath(scratch)
        self.overlay, self.mlflow = f"{scratch}/overlay", f"{scratch}/mlflow"
        self.written = f"{self.overlay}/written"
        """The file /a/b that the trial writes is really written/a/b."""
        self.temporary = f"{scratch}/tmp"
        self.outside_writes = f"{scratch}/outside-writes"
        """A line of JSON for each OutsideWrite."""
        self.shared_memory = f"{scratch}/shared-memory"
        """The paths that it has made in /dev/shm, each ended by a NUL."""


class OutsideWrite(NamedTuple):
    """A write outside the trial's folder, by a program or a compiled library."""

    program: str
    path: str
    was_refused: bool
    """Otherwise it was redirected."""


class LoaderReport(NamedTuple):
    """What one DataLoader gave for training."""

    fetches: int
    workers: int
    prefetched: int
    """How many batches its workers may prepare ahead."""
    ready: list[tuple[int, int]]
    """At each fetch, the steps made and the batches that were prepared and waiting."""
    batch_bytes: int
    epochs: list[list[int]]
    """Of a stream, a checksum of each sample, for each pass through it."""
    complete: list[bool]
    """Whether each pass was read to its end."""
    fills_a_cache: bool = False
    """Whether its dataset, read in the script's own process, held more and more."""


class Choice(NamedTuple):
    """What became of the speed-ups in a trial. The texts are reasons."""

    in_use: list[SpeedUp]
    inexact: list[SpeedUp]
    """Those that could not be compared exactly with the plain job: they change its precision or its draws."""
    gains: dict[SpeedUp, float]
    """What each that was weighed adds to the others."""
    why_not: dict[SpeedUp, str]
    """Those that do not apply to the script."""
    no_gain: dict[SpeedUp, str]
    failed: dict[SpeedUp, str]
    """Those that raised, or whose results differed."""
    coming: Sequence[SpeedUp] = ()
    """Those of `in_use` that were still getting ready, as a cache is in a long first epoch."""
    plain_ms: float | None = None
    """A step without those of `auto`, timed last of all. It shows if a baseline had a slow start."""
    pads_with_dropout: bool = False


class StepProfile(NamedTuple):
    busy_ms: float | None
    """How long the GPU works in a step. None on a CPU."""
    kinds_ms: dict[str, float]
    """A step's kernels, or on a CPU its operators, by KernelKind."""
    sync_lines: list[str]
    """Those of the script's own at which the host waits for the GPU most often."""


class LargerBatch(NamedTuple):
    rows: int
    passes: int
    """In a step. Both are as the script has them."""
    factor: int
    """So many batches were made one."""
    gpu_share: float
    """The GPU's time for that one, over its time for them apart."""
    peak_gb: float


class TrialReport(NamedTuple):
    steps: int
    """Later ones are no measure of the job."""
    warm_up_s: float
    """From the script's first optimizer to the end of the warm-up."""
    compiles: bool
    compiling_steps: list[int]
    """The steps in which torch compiled something."""
    loaders: list[LoaderReport]
    choice: Choice
    avoids_cudnns_attention: bool = False
    profile: StepProfile | None = None
    larger_batch: LargerBatch | None = None
