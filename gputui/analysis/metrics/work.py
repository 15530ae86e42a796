"""How much work all the ranks do in a step. Ranks that split one model between them share their samples."""

from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.data.series import Floats
from gputui.hardware import ratings
from gputui.protocol.series import StepSeries


class Work:
    """The rates of all ranks' work over all the timed steps, so that slow steps count."""

    def __init__(self, run: RunData, timed_steps: Floats, mean_step_ms: float | None) -> None:
        self._run, self._facts = run, run.lead.facts
        self._steps_per_s = 1000 / mean_step_ms if mean_step_ms and mean_step_ms > 0 else None
        self.throughput = self._per_s(items_per_step(run, timed_steps))
        self.tokens_per_s = self.throughput if self._facts.item == "tokens" else None
        self.flops_per_step = self._facts.flops_per_step

    def throughput_unit(self) -> str | None:
        return None if self.throughput is None else f"{self._facts.item or 'samples'}/s"

    def inferences_per_s(self) -> float | None:
        if not (self.throughput and self._run.traits.counts_inferences):
            return None
        return self.throughput / int(self._run.config.params["seq_len"])

    def mfu_pct(self) -> float | None:
        """The share of the card's rated bf16 speed that the model's own operations use."""
        run, flops_per_s = self._run, self._per_s(self.flops_per_step)
        rating = ratings.rating(run.lead.device.name) if run.lead.device else None
        if not (rating and flops_per_s and self._facts.dtype == "bf16"):
            return None
        cards = len({rank.device.uuid for rank in run.ranks.values() if rank.device})
        return 100 * flops_per_s * (run.world_size / cards) / (rating.tflops * 1e12)

    def _per_s(self, per_step: float | None) -> float | None:
        return per_step * self._steps_per_s if per_step and self._steps_per_s else None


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
