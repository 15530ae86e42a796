"""How much work all the ranks do in a step. Ranks that split one model between them share their samples."""

from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.data.series import Floats
from gputui.protocol.series import StepSeries


def items_per_step(run: RunData, steps: Floats) -> float | None:
    """The mean over these steps, or None where it cannot be known."""
    ranks = [rank for _, rank in sorted(run.ranks.items()) if rank.steps]
    replicas = _replicas(run, ranks)
    if replicas is None or any(rank.facts.samples_unknown for rank in ranks):
        return None
    if run.lead.facts.items_per_step:
        return run.lead.facts.items_per_step * replicas
    counted = [samples for rank in ranks if (samples := _samples_per_step(rank, steps))]
    if not counted:
        return None
    if replicas == run.world_size == len(ranks):
        return sum(counted)  # One rank may load the batches of all.
    if replicas == run.world_size and len(counted) < len(ranks):
        return None
    return counted[0] * replicas


def _samples_per_step(rank: Rank, steps: Floats) -> float | None:
    steps = steps[steps <= rank.steps]
    samples = rank.series[StepSeries.SAMPLES].lookup(steps)[1]
    return float(samples.sum()) / len(steps) if len(samples) > len(steps) / 2 else None


def _replicas(run: RunData, ranks: list[Rank]) -> int | None:
    """How many groups of ranks work on samples of their own."""
    facts = run.lead.facts
    if not facts.replicas_unknown:
        return facts.replicas or run.world_size
    # A script that averages its gradients by hand shows itself: each rank has a loss, and no two are equal.
    first_losses = {rank.series[StepSeries.LOSS].first for rank in ranks}
    return run.world_size if len(first_losses) == run.world_size and None not in first_losses else None
