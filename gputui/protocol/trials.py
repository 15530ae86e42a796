"""What passes between a trial of `tune` or `fit` and the process that has started it.

Every trial runs under the guard. One of `tune` also has a pace. It warms up, makes the WAITING file, and
stands still until the GO file is there. It then makes its timed steps, writes its report, makes the FINISHED
file, and stands still until it is killed. The files lie in its run folder.
"""

from __future__ import annotations

import json
import os
from typing import NamedTuple

WAITING, GO, FINISHED, REPORT = "trial.waiting", "trial.go", "trial.finished", "trial.json"
WARM_STEPS = 5
"""Enough to compile. A later step that captures a CUDA graph is marked, and not timed."""


class Pace(NamedTuple):
    steps: int
    """It makes at least so many, unless they take longer than `most_s`."""
    least_s: float
    """It goes on for at least so long after the warm-up."""
    most_s: float
    is_first: bool = False
    """The first trial goes on past the end of its second epoch, if that comes within `most_s`."""
    tail_s: float = 0
    """Noting its samples slows a short step. It then goes on for so long without that, to be timed."""
    times_phases: bool = True
    """The search needs to know how long a step waits for data. The proof does not."""
    draw: int = 0
    """All trials start from the same weights. Those of one draw also get the same random numbers after."""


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
        return cls(Pace(*pace) if pace else None, *others)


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

    epochs: list[list[int]]
    """A checksum of each sample, for each pass through it."""
    complete: list[bool]
    """Whether each pass was read to its end."""
    first_steps: list[int]
    """The steps that had been made when each pass began."""
    workers: int
    prefetched: int
    """How many batches its workers may prepare ahead."""
    ready: list[tuple[int, int]]
    """At each fetch, the steps made and the batches that were prepared and waiting."""
    batch_bytes: int
    fills_a_cache: bool = False
    """Whether its dataset, read in the script's own process, held more and more."""
    changed_while_read: bool = False
    """Whether the script changed its dataset while workers were reading their copies."""
    counts_its_reads: bool = False


class TrialReport(NamedTuple):
    warm_up_s: float
    """From the script's first optimizer to the end of the warm-up."""
    compiles: bool
    compiling_steps: list[int]
    """The steps in which torch compiled something."""
    why_not: dict[str, str]
    """For each speed-up that does not apply to the script, the reason."""
    loaders: list[LoaderReport]
    steps_before_the_tail: int = 0
    """0 if it had none."""
