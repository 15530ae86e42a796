"""The gpu-check preset's figures for each rank, and the cards that are slower than their peers."""

import statistics
from collections import Counter
from typing import NamedTuple

import numpy as np

from gputui.analysis.metrics.summaries import CardFigures
from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.protocol.series import StepSeries

_LAGS_BELOW_PCT = 88
"""Healthy cards of one kind differ by several percent under their power cap."""
_SHARER_LAGS_BELOW_PCT = 60
"""Ranks that share a device take turns, and not evenly."""
_MIN_STEPS = 4


class Lag(NamedTuple):
    card: CardFigures
    value: float
    others: float
    unit: str

    @property
    def share_pct(self) -> float:
        return 100 * self.value / self.others


def figures(run: RunData) -> list[CardFigures]:
    """One for each rank that has named its device."""
    devices = {number: rank.device for number, rank in sorted(run.ranks.items()) if rank.device}
    sharers = Counter((device.host, device.uuid) for device in devices.values())
    found = []
    for number, device in devices.items():
        rank = run.ranks[number]
        card = run.card_of(rank)
        found.append(
            CardFigures(
                rank=number,
                gpu=card.info.index if card else None,
                name=device.name,
                ranks_on_it=sharers[device.host, device.uuid],
                burst_tflops=rank.facts.burst_tflops,
                sustained_tflops=_sustained_tflops(rank),
                memory_gb_per_s=rank.facts.memory_gb_per_s,
                to_device_gb_per_s=rank.facts.to_device_gb_per_s,
                to_host_gb_per_s=rank.facts.to_host_gb_per_s,
                wrong_products=int(np.nansum(rank.series[StepSeries.WRONG_PRODUCTS].y)),
            )
        )
    return found


def _sustained_tflops(rank: Rank) -> float | None:
    """The median of the second half of the steps, when the card is warm."""
    values = rank.series[StepSeries.TFLOPS].y
    return float(np.median(values[len(values) // 2 :])) if len(values) else None


def lags(run: RunData) -> list[Lag]:
    """The cards that are clearly slower than the others of their kind, the slowest first."""
    if not run.traits.reads_card_health or min(rank.steps for rank in run.ranks.values()) < _MIN_STEPS:
        return []
    cards = figures(run)
    return sorted(filter(None, (_lag(card, cards) for card in cards)), key=lambda lag: lag.share_pct)


def _lag(card: CardFigures, cards: list[CardFigures]) -> Lag | None:
    kind = (card.name, card.ranks_on_it)
    peers = [peer for peer in cards if peer is not card and (peer.name, peer.ranks_on_it) == kind]
    speeds = [("TFLOP/s", card.sustained_tflops, [peer.sustained_tflops for peer in peers])]
    if card.ranks_on_it == 1:  # A copy is over too soon for sharers to meet the same competition.
        speeds.append(("GB/s of memory", card.memory_gb_per_s, [peer.memory_gb_per_s for peer in peers]))
    limit_pct = _LAGS_BELOW_PCT if card.ranks_on_it == 1 else _SHARER_LAGS_BELOW_PCT
    for unit, value, others in speeds:
        if value and (known := list(filter(None, others))):
            lag = Lag(card, value, statistics.median(known), unit)
            if lag.share_pct < limit_pct:
                return lag
    return None
