"""The checks of the gpu-check preset. Of several cards, the worst one decides, and is named."""

from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from gputui.analysis.checks.outcomes import ON_CPU, judged, not_yet, ran_all_steps, skip
from gputui.analysis.metrics import cards
from gputui.analysis.metrics.summaries import CardFigures
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Check
from gputui.data.parts import Card, Rank
from gputui.data.run import RunData
from gputui.hardware import specs
from gputui.protocol.series import GpuSeries, StepSeries
from gputui.units import milliseconds, plural, quantity

_WORST_FIRST = ("fail", "skip", "pass")


def products(run: RunData, metrics: Metrics) -> Check | None:
    titles = {card.rank: card.title for card in cards.figures(run)}
    ranks = {titles.get(n, f"rank {n}"): run.ranks.get(n, Rank()) for n in range(run.world_size)}
    worst = _worst([(title, _products_of(run, rank)) for title, rank in ranks.items()])
    if worst.status != "pass":
        return worst
    total = sum(rank.series[StepSeries.PRODUCTS].y.sum() for rank in ranks.values())
    return replace(worst, detail=f"{total:,.0f} repeats are identical, and a sample matches the CPU")


def _products_of(run: RunData, rank: Rank) -> Check:
    error, series = rank.facts.product_error, rank.series
    wrong, total = series[StepSeries.WRONG_PRODUCTS].y.sum(), series[StepSeries.PRODUCTS].y.sum()
    if error is not None and not error <= 1:
        return judged("products", False, "a product differs from the CPU's by more than rounding explains")
    if wrong:
        return judged(
            "products", False, f"{wrong:,.0f} of {total:,.0f} repeats of one product came out differently"
        )
    if run.on_cpu:
        return skip("products", "there is no GPU to check")
    return not_yet(run, "products") if error is None or not total else judged("products", True, "")


def all_reduce(run: RunData, metrics: Metrics) -> Check | None:
    if (run.config.nproc or 1) == 1:
        return None
    wrong = [run.ranks.get(number, Rank()).facts.all_reduce_wrong for number in range(run.config.nproc or 1)]
    for number, count in enumerate(wrong):
        if count:
            return judged("all_reduce", False, f"rank {number} got {plural(count, 'wrong sum')}")
    if None in wrong:
        return not_yet(run, "all_reduce")
    facts = run.lead.facts
    slowest_ms = max(rank.facts.all_reduce_ms or 0 for rank in run.ranks.values())
    speed = f"{quantity(facts.all_reduce_mb, 'MB')} in {milliseconds(slowest_ms)}"
    return judged("all_reduce", True, f"exact on all {len(wrong)} ranks, {speed} over {facts.backend}")


def burst(run: RunData, metrics: Metrics) -> Check | None:
    limit_pct = run.config.checks.min_burst_pct
    return _shares_of_rated(run, "burst", lambda card: card.burst_tflops, "TFLOP/s", limit_pct)


def sustained(run: RunData, metrics: Metrics) -> Check | None:
    def measured(card: CardFigures) -> float | None:
        return card.sustained_tflops if ran_all_steps(run) else None

    return _shares_of_rated(run, "sustained", measured, "TFLOP/s", run.config.checks.min_sustained_pct)


def bandwidth(run: RunData, metrics: Metrics) -> Check | None:
    limit_pct = run.config.checks.min_bandwidth_pct
    return _shares_of_rated(run, "bandwidth", lambda card: card.memory_gb_per_s, "GB/s", limit_pct)


def _shares_of_rated(
    run: RunData,
    name: str,
    figure_of: Callable[[CardFigures], float | None],
    unit: Literal["TFLOP/s", "GB/s"],
    limit_pct: float | None,
) -> Check | None:
    if limit_pct is None:
        return None
    if run.on_cpu:
        return skip(name, ON_CPU)

    def check(card: CardFigures) -> Check:
        if (measured := figure_of(card)) is None:
            return not_yet(run, name)
        amount, rating = quantity(measured, unit), specs.rating(card.name)
        if card.ranks_on_it > 1:
            return skip(name, f"{amount}, but {card.ranks_on_it} ranks share the card")
        if rating is None:
            return skip(name, f"{amount}, but this card's rated figure is not known")
        rated = rating.tflops if unit == "TFLOP/s" else rating.gb_per_s
        share_pct, detail = 100 * measured / rated, f"{amount} of a rated {rated:,g}"
        return judged(name, share_pct >= limit_pct, detail, share_pct, limit_pct, "%")

    checks = [(card.title, check(card)) for card in cards.figures(run)]
    return _worst(checks) if checks else not_yet(run, name)


def pcie(run: RunData, metrics: Metrics) -> Check | None:
    def check(card: Card) -> Check | None:
        # The widest seen, as an idle link may narrow to save power.
        width, most = _highest(card, GpuSeries.PCIE_WIDTH), card.info.pcie_max_width
        if width is None or most is None:
            return None
        detail = f"the link has {width} of {most} lanes"
        if width < most <= 2 * width:
            # Clouds wire a T4, an A10G or an L4 that way, and so do desktops with two cards.
            return skip("pcie", f"{detail}, which may be how its slot is wired")
        return judged("pcie", width >= most, detail)

    return _by_nvml(run, "pcie", check)


def ecc(run: RunData, metrics: Metrics) -> Check | None:
    def check(card: Card) -> Check | None:
        if (errors := _highest(card, GpuSeries.ECC_ERRORS)) is None:
            return None
        return judged(
            "ecc", errors == 0, f"{plural(errors, 'uncorrected error')} since the driver was loaded"
        )

    return _by_nvml(run, "ecc", check)


def rows(run: RunData, metrics: Metrics) -> Check | None:
    def check(card: Card) -> Check | None:
        count = _highest(card, GpuSeries.REMAPPED_ROWS)
        unfinished = _highest(card, GpuSeries.REMAP_UNFINISHED)
        if count is None:
            return None
        more = ", and a remapping has failed or waits for a reset" if unfinished else ""
        return judged("rows", not unfinished, f"{plural(count, 'memory row')} remapped{more}")

    return _by_nvml(run, "rows", check)


def _by_nvml(run: RunData, name: str, check: Callable[[Card], Check | None]) -> Check:
    """`check` gives None for a card that lacks the reading."""
    if run.on_cpu:
        return skip(name, ON_CPU)
    unread = skip(name, "NVML does not report it for this card") if run.lead.steps else not_yet(run, name)
    checks = [(f"GPU {card.info.index}", check(card) or unread) for card in run.used_cards]
    return _worst(checks) if checks else unread


def _worst(checks: list[tuple[str, Check]]) -> Check:
    """Each check comes with the title of its card, which is left out where all have the same to say."""
    title, worst = min(checks, key=lambda pair: (_WORST_FIRST.index(pair[1].status), pair[1].value or 0))
    if worst.pending or all(check == worst for _, check in checks):
        return worst
    return replace(worst, detail=f"{title}: {worst.detail}")


def _highest(card: Card, name: GpuSeries) -> int | None:
    values = card.series[name].y
    return int(max(values)) if len(values) else None
