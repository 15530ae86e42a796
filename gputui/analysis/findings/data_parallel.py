"""Findings on data-parallel ranks that train on the same batches, or whose weights drift apart."""

from itertools import combinations

import numpy as np

from gputui.analysis.findings.common import at_line
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.protocol.series import StepSeries

_MAX_RANKS = 16
_COMPARED_LOSSES = 5


def duplicate_batches(run: RunData, metrics: Metrics) -> Finding | None:
    # Ranks that split one model between them are meant to share their batches.
    if run.lead.facts.replicas != run.world_size:
        return None
    ranks = sorted(run.ranks.items())[:_MAX_RANKS]
    for (first, rank), (second, other) in combinations(ranks, 2):
        if _have_the_same_batches(rank, other):
            return Finding(
                "duplicate_batches",
                f"Ranks {first} and {second} train on the same batches{at_line(rank.facts.batches_line)}.",
                "They repeat each other's work, so more ranks give no more samples.",
                "Give the DataLoader a DistributedSampler, or seed each rank's data with its rank.",
            )
    return None


def _have_the_same_batches(rank: Rank, other: Rank) -> bool:
    """Data that never changes at all is a benchmark's, and no mistake."""
    if inputs := rank.facts.input_checksums:
        return inputs == other.facts.input_checksums and len(set(inputs)) > 1
    batches = rank.facts.batch_checksums
    if not batches or batches != other.facts.batch_checksums or len(set(batches)) == 1:
        return False
    # Each rank may take its own slice of the batch that all have loaded.
    mine, theirs = (side.series[StepSeries.LOSS].y[:_COMPARED_LOSSES] for side in (rank, other))
    return len(mine) > 1 and np.array_equal(mine, theirs)


def replicas_differ(run: RunData, metrics: Metrics) -> Finding | None:
    first = run.ranks.get(0)
    if first is None or 1 not in first.checksums or first.facts.replicas not in (None, run.world_size):
        return None
    for number, other in sorted(run.ranks.items()):
        if number and (drift := _drift(first, other)):
            step, indices = drift
            last = run.steps_before + step - 1
            names = [name for index, name in enumerate(first.checksums[1].names) if index in indices]
            which = f", in {names[0]}{' and others' if len(names) > 1 else ''}" if names else ""
            return Finding(
                "replicas_differ",
                f"After step {last:,}, ranks 0 and {number} hold different weights{which}.",
                f"Their gradients{at_line(first.facts.backward_line)} are not averaged, so each trains a "
                "model of its own.",
                "Wrap the whole model in DistributedDataParallel, call the wrapper and not its .module, and "
                "end no_sync() before the last pass.",
            )
    return None


def _drift(rank: Rank, other: Rank) -> tuple[int, set[int]] | None:
    """The step from which weights that should agree have differed, and which they are."""
    steps = sorted(rank.checksums.keys() & other.checksums.keys())
    if len(steps) < 2 or steps[0] != 1 or len(rank.checksums[1].weights) != len(other.checksums[1].weights):
        return None
    differing = {
        step: _differing(rank.checksums[step].weights, other.checksums[step].weights) for step in steps
    }
    at_the_start = differing.pop(1)
    if rank.facts.replicas is None:
        # With no wrapper and no sampler, only equal starts show that the ranks are meant to be replicas.
        rates = [side.series[StepSeries.LR].first for side in (rank, other)]
        if at_the_start or rates[0] != rates[1]:
            return None
    elif len(at_the_start) == len(rank.checksums[1].weights):
        # Nothing has made the ranks agree at all. Where only a part differs, that is split on purpose.
        at_the_start = set()
    # Ranks that average their weights now and then agree at some of the steps.
    if all(indices - at_the_start for indices in differing.values()):
        return steps[1], differing[steps[1]] - at_the_start
    return None


def _differing(mine: list[int], theirs: list[int]) -> set[int]:
    return {
        index for index, (checksum, other) in enumerate(zip(mine, theirs, strict=False)) if checksum != other
    }
