"""Throughput, FLOPs and MFU over all ranks. Ranks that split one model between them share their samples."""

import numpy as np

from gputui.analysis.metrics import speedups
from gputui.analysis.metrics.timing import SAMPLE_SIZE
from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.data.series import Floats
from gputui.hardware import specs
from gputui.protocol.series import StepSeries

_NEAR_SAMPLES = 10


class Work:
    """The rates of all ranks' work over all the timed steps, so that slow steps count."""

    def __init__(self, run: RunData, timed_steps: Floats, mean_step_ms: float | None) -> None:
        self._run, self._facts = run, run.lead.facts
        self._steps_per_s = 1000 / mean_step_ms if mean_step_ms and mean_step_ms > 0 else None
        self.throughput = self._per_s(items_per_step(run, timed_steps))
        self.tokens_per_s = (
            self.throughput
            if self._facts.item == "tokens"
            else self._per_s(_tokens_per_step(run, timed_steps))
        )
        self.flops_per_step = _flops_per_step(run, timed_steps)

    def throughput_unit(self) -> str | None:
        return None if self.throughput is None else f"{self._facts.item or 'samples'}/s"

    def inferences_per_s(self) -> float | None:
        if not (self.throughput and self._run.traits.counts_inferences):
            return None
        return self.throughput / int(self._run.config.params["seq_len"])

    def mfu_pct(self) -> float | None:
        """The share of the card's rated bf16 speed that the model's own operations use."""
        run, flops_per_s = self._run, self._per_s(self.flops_per_step)
        rating = specs.rating(run.lead.device.name) if run.lead.device else None
        # A preset's dtype is a setting. A script is held to the bf16 speed that it could reach.
        if not (rating and flops_per_s and self._facts.dtype in ("bf16", None)):
            return None
        ranks = [rank for rank in run.ranks.values() if rank.device]
        cards = {rank.device.uuid for rank in ranks if rank.device}
        cards.update(card for rank in ranks for card in rank.facts.other_cards or ())
        # The ranks on other nodes are taken to have cards as these do.
        all_cards = len(cards) * max(run.world_size / len(ranks), 1)
        return 100 * flops_per_s / (all_cards * rating.tflops * 1e12)

    def bandwidth_pct(self, decode_tokens_per_s: float | None) -> float | None:
        """The share of the card's rated memory bandwidth that decoding uses."""
        device, read_bytes = self._run.lead.device, self._facts.decode_bytes_per_token
        rating = specs.rating(device.name) if device else None
        if not (rating and read_bytes and decode_tokens_per_s):
            return None
        return 100 * read_bytes * decode_tokens_per_s / (rating.gb_per_s * 1e9)

    def _per_s(self, per_step: float | None) -> float | None:
        return per_step * self._steps_per_s if per_step and self._steps_per_s else None


def items_per_step(run: RunData, steps: Floats) -> float | None:
    """The mean over these steps, or None where it cannot be known."""
    ranks = _training_ranks(run)
    replicas = _replicas(run, ranks)
    if replicas is None or any(rank.facts.samples_unknown for rank in ranks):
        return None
    if run.lead.facts.items_per_step:
        return run.lead.facts.items_per_step * replicas
    counted = [samples for rank in ranks if (samples := _samples_per_step(run, rank, steps))]
    return _of_all_replicas(run, ranks, counted, replicas)


def _tokens_per_step(run: RunData, steps: Floats) -> float | None:
    ranks = _training_ranks(run)
    counted = [tokens for rank in ranks if (tokens := _counted_mean(run, rank, StepSeries.TOKENS, steps))]
    replicas = _replicas(run, ranks) if counted else None
    return _of_all_replicas(run, ranks, counted, replicas) if replicas else None


def _flops_per_step(run: RunData, steps: Floats) -> float | None:
    if run.lead.facts.flops_per_step:
        return run.lead.facts.flops_per_step * run.world_size
    ranks = _training_ranks(run)
    if not len(steps):  # A step's FLOPs are known even if it was not timed.
        steps = run.lead.series[StepSeries.FLOPS].x
    counted = [flops for rank in ranks if (flops := _counted_mean(run, rank, StepSeries.FLOPS, steps))]
    if not counted or len(counted) < len(ranks) or any(rank.facts.flops_unknown for rank in ranks):
        return None
    return sum(counted) / len(counted) * run.world_size


def _training_ranks(run: RunData) -> list[Rank]:
    return [rank for _, rank in sorted(run.ranks.items()) if rank.steps]


def _of_all_replicas(run: RunData, ranks: list[Rank], counted: list[float], replicas: int) -> float | None:
    if not counted:
        return None
    if replicas == run.world_size == len(ranks):
        return sum(counted)  # One rank may load the batches of all.
    if replicas == run.world_size and len(counted) < len(ranks):
        return None
    return counted[0] * replicas


def _samples_per_step(run: RunData, rank: Rank, steps: Floats) -> float | None:
    if rank.facts.samples_from_inputs:
        return _counted_mean(run, rank, StepSeries.SAMPLES, steps)
    steps = steps[steps <= rank.steps]
    samples = rank.series[StepSeries.SAMPLES].lookup(steps)[1]
    return float(samples.sum()) / len(steps) if len(samples) > len(steps) / 2 else None


def _counted_mean(run: RunData, rank: Rank, name: StepSeries, steps: Floats) -> float | None:
    """Speed-ups leave a step's work as it is. Where they hide it, as replay does, earlier steps stand in."""
    mean, began = _sampled_mean(rank, name, steps), speedups.first_steps(run)
    if mean is not None or not began:
        return mean
    hidden_from = min(
        (began[used] for used in speedups.REPLAYING & began.keys()), default=max(began.values())
    )
    plain_steps = rank.series[StepSeries.STEP_MS].between(hidden_from - SAMPLE_SIZE, hidden_from - 1)[0]
    return _sampled_mean(rank, name, np.union1d(plain_steps, rank.series[name].thinned(SAMPLE_SIZE)[0]))


def _sampled_mean(rank: Rank, name: StepSeries, steps: Floats) -> float | None:
    """The mean over these steps of a series that only some of them have.

    The first steps are sampled far more often than later ones, so each gap is filled from those near it.
    """
    series = rank.series[name]
    found, values = series.lookup(steps)
    if not found.any():
        return None
    gaps = steps[~found]
    # Most of the steps could not be counted, as where they replay a CUDA graph or are of an unknown kind.
    is_timed, has_pause = (
        rank.series[mark].lookup(gaps)[0] for mark in (StepSeries.BACKWARD_MS, StepSeries.HAS_PAUSE)
    )
    sampled = (is_timed & ~has_pause).sum()
    if sampled > len(values):
        return None
    sums, after = np.concatenate([[0], np.cumsum(values)]), np.searchsorted(steps[found], gaps)
    low, high = np.maximum(after - _NEAR_SAMPLES, 0), np.minimum(after + _NEAR_SAMPLES, len(values))
    return float(sums[-1] + ((sums[high] - sums[low]) / (high - low)).sum()) / len(steps)


def _replicas(run: RunData, ranks: list[Rank]) -> int | None:
    """How many groups of ranks work on samples of their own."""
    facts = run.lead.facts
    if not facts.replicas_unknown:
        return facts.replicas or run.world_size
    # A script that averages its gradients by hand shows itself: each rank has a loss, and no two are equal.
    first_losses = {rank.series[StepSeries.LOSS].first for rank in ranks}
    return run.world_size if len(first_losses) == run.world_size and None not in first_losses else None
