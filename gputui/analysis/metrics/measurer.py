"""The calculations that the metrics table refers to."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gputui.analysis.metrics import cards, logged, loss, memory, power, progress, time_split, timing, work
from gputui.analysis.metrics.reference import AgainstReference, against_reference
from gputui.analysis.metrics.summaries import CardFigures, Summary
from gputui.analysis.metrics.table import METRICS, Metrics
from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.data.series import Floats, Series
from gputui.events import Profile
from gputui.protocol.facts import Facts
from gputui.protocol.series import PAUSES, GpuSeries, HostSeries, Phase, StepSeries
from gputui.units import GB


def measure(run: RunData) -> Metrics:
    """Computes every metric of the table."""
    measurer = Measurer(run)
    return Metrics(**{key: declared.compute(measurer) for key, declared in METRICS.items()})


class Measurer:
    """A run, as the table's rows ask about it. Each answer is for the lead rank unless it says so."""

    def __init__(self, run: RunData) -> None:
        self._run = run
        self.lead: Rank = run.lead
        self.facts: Facts = run.lead.facts
        self.profile: Profile | None = run.lead.profiles.get("torch")
        self.memory_profile: Profile | None = memory.profile(run)
        self._most_steps = timing.SAMPLE_SIZE if run.is_running else None
        self._timed_steps, self._timed_ms = run.lead.timed_ms.thinned(self._most_steps)

    # Of any series

    def last(self, name: StepSeries) -> float | None:
        return self.lead.series[name].last

    @cached_property
    def losses(self) -> Series:
        return loss.lead_curve(self._run)

    def loss_decrease_pct(self) -> float | None:
        return loss.decrease_pct(self.losses.first, self.losses.last)

    def timed_median(self, name: StepSeries) -> float | None:
        """The median over the steps that count for the statistics."""
        steps, values = self.lead.series[name].thinned(self._most_steps)
        return _median(values[self.lead.timed_ms.lookup(steps)[0]])

    def largest(self, name: StepSeries) -> float | None:
        """The largest value on any rank."""
        return _largest([rank.series[name] for rank in self._run.ranks.values()])

    def always_true(self, name: StepSeries) -> bool | None:
        """Whether no rank has a 0 in it."""
        if not len(self.lead.series[name]):
            return None
        return all(bool(rank.series[name].y.all()) for rank in self._run.ranks.values())

    def gpu_median(self, name: GpuSeries) -> float | None:
        """The median reading of the cards in use, during the timed steps."""
        return _median(timing.gpu_readings(self._run, name))

    def host_peak_gb(self, name: HostSeries) -> float | None:
        """The largest value of a series of bytes on any node, in GB."""
        peak_bytes = _largest([node.series[name] for node in self._run.nodes.values()])
        return None if peak_bytes is None else peak_bytes / GB

    # Speed

    def step_percentile(self, percentile: float) -> float | None:
        return float(np.percentile(self._timed_ms, percentile)) if len(self._timed_ms) else None

    @cached_property
    def mean_step_ms(self) -> float | None:
        return float(self.lead.timed_ms.y.mean()) if len(self._timed_ms) else None

    def phase_ms(self) -> dict[str, float]:
        """The median time of each phase of a step. Without a forward pass there is no split to speak of."""
        medians = {phase: self.timed_median(phase.series) for phase in Phase if phase not in PAUSES}
        if medians[Phase.FORWARD] is None:
            return {}
        return {str(phase): ms for phase, ms in medians.items() if ms is not None}

    @cached_property
    def work(self) -> work.Work:
        return work.Work(self._run, self._timed_steps, self.mean_step_ms)

    def slowest_rank(self) -> int | None:
        return timing.slowest_rank(self._run)

    @cached_property
    def against(self) -> AgainstReference | None:
        return against_reference(
            self._run, self.step_percentile(50), self.lowest(lambda card: card.sustained_tflops)
        )

    # The card check

    @cached_property
    def cards(self) -> list[CardFigures] | None:
        return cards.figures(self._run) if self._run.traits.reads_card_health else None

    def lowest(self, figure_of: Callable[[CardFigures], float | None]) -> float | None:
        """A figure of the card that is worst at it."""
        return min(filter(None, map(figure_of, self.cards or ())), default=None)

    def all_reduce_gb_per_s(self) -> float | None:
        """The bus bandwidth, as NCCL's own tests give it: what a rank sends, over the slowest one's time."""
        times_ms = [rank.facts.all_reduce_ms for rank in self._run.ranks.values()]
        count = self._run.world_size
        if not (self.facts.all_reduce_mb and all(times_ms)):
            return None
        return 2 * (count - 1) / count * self.facts.all_reduce_mb / max(filter(None, times_ms))

    # The run as a whole

    @cached_property
    def total(self) -> progress.Total | None:
        return progress.total(self._run)

    @cached_property
    def epoch(self) -> progress.CurrentEpoch | None:
        return progress.epoch(self._run)

    def steps_before(self) -> int:
        return self._run.steps_before

    def time_pct(self) -> dict[str, float] | None:
        return time_split.shares_pct(self._run)

    def early_loss(self) -> float | None:
        return loss.early(self._run)

    def late_loss(self) -> float | None:
        return loss.late(self._run)

    @cached_property
    def logged(self) -> dict[str, Summary]:
        return logged.summaries(self._run)

    def peak_mem_gb(self) -> float | None:
        """A step that runs out of memory never ends, so its peak is not in the series."""
        peaks = [
            self.largest(StepSeries.PEAK_MEM_GB),
            *map(memory.allocated_gb, self._run.oom_snapshots.values()),
        ]
        return max((peak for peak in peaks if peak is not None), default=None)

    def process_vram_gb(self) -> float | None:
        """The most that NVML gave for an attached process on one card. Other runs have torch's count."""
        cards = self._run.used_cards if self._run.traits.is_attached else []
        peak_bytes = _largest([card.series[GpuSeries.OWN_BYTES] for card in cards])
        return None if peak_bytes is None else peak_bytes / GB

    def memory_split_gb(self) -> dict[str, float] | None:
        return memory.split_gb(self._run)

    def duration_s(self) -> float | None:
        return self._run.latest_t - self._run.meta.created if self._run.traits.runs_here else None

    @cached_property
    def energy(self) -> power.Energy | None:
        return power.energy_used(self._run, (self._run.meta.created, self._run.latest_t))

    def energy_per_step_j(self) -> float | None:
        steps = timing.undisturbed_steps(self.lead)
        used = power.energy_used(self._run, timing.window(self.lead, *steps)) if steps else None
        return used.joules / (1 + steps[1] - steps[0]) if used and steps else None


def _largest(columns: list[Series]) -> float | None:
    return max((float(series.y.max()) for series in columns if len(series)), default=None)


def _median(values: Floats) -> float | None:
    return float(np.median(values)) if len(values) else None
