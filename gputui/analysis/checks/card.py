"""The checks of the card itself."""

from typing import Literal

from gputui.analysis.checks.base import ON_CPU, judged, not_yet, ran_all_steps, skip
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Check
from gputui.data.run import RunData
from gputui.hardware import ratings
from gputui.protocol.series import GpuSeries, StepSeries
from gputui.units import plural, quantity


def products(run: RunData, metrics: Metrics) -> Check | None:
    error, series = run.lead.facts.product_error, run.lead.series
    wrong, total = series[StepSeries.WRONG_PRODUCTS].y.sum(), series[StepSeries.PRODUCTS].y.sum()
    if error is not None and not error <= 1:
        return judged("products", False, "a product differs from the CPU's by more than rounding explains")
    if wrong:
        return judged(
            "products", False, f"{wrong:,.0f} of {total:,.0f} repeats of one product came out differently"
        )
    if run.on_cpu:
        return skip("products", "there is no GPU to check")
    if error is None or not total:
        return not_yet(run, "products")
    return judged("products", True, f"{total:,.0f} repeats are identical, and a sample matches the CPU")


def burst(run: RunData, metrics: Metrics) -> Check | None:
    return _share_of_rated(run, "burst", metrics.burst_tflops, "TFLOP/s", run.config.checks.min_burst_pct)


def sustained(run: RunData, metrics: Metrics) -> Check | None:
    measured = metrics.sustained_tflops if ran_all_steps(run) else None
    return _share_of_rated(run, "sustained", measured, "TFLOP/s", run.config.checks.min_sustained_pct)


def bandwidth(run: RunData, metrics: Metrics) -> Check | None:
    limit_pct = run.config.checks.min_bandwidth_pct
    return _share_of_rated(run, "bandwidth", metrics.memory_gb_per_s, "GB/s", limit_pct)


def _share_of_rated(
    run: RunData, name: str, measured: float | None, unit: Literal["TFLOP/s", "GB/s"], limit_pct: float | None
) -> Check | None:
    if limit_pct is None:
        return None
    if run.on_cpu:
        return skip(name, ON_CPU)
    if measured is None or run.lead.device is None:
        return not_yet(run, name)
    amount = quantity(measured, unit)
    rating = ratings.rating(run.lead.device.name)
    if rating is None:
        return skip(name, f"{amount}, but this card's rated figure is not known")
    rated = rating.tflops if unit == "TFLOP/s" else rating.gb_per_s
    share_pct = 100 * measured / rated
    return judged(name, share_pct >= limit_pct, f"{amount} of a rated {rated:,g}", share_pct, limit_pct, "%")


def pcie(run: RunData, metrics: Metrics) -> Check | None:
    # The widest seen, as an idle link may narrow to save power.
    width = _highest(run, GpuSeries.PCIE_WIDTH)
    most = run.used_cards[0].info.pcie_max_width if run.used_cards else None
    if width is None or most is None:
        return _unread(run, "pcie")
    detail = f"the link has {width} of {most} lanes"
    if width < most <= 2 * width:
        # Clouds wire a T4, an A10G or an L4 that way, and so do desktops with two cards.
        return skip("pcie", f"{detail}, which may be how its slot is wired")
    return judged("pcie", width >= most, detail)


def ecc(run: RunData, metrics: Metrics) -> Check | None:
    errors = _highest(run, GpuSeries.ECC_ERRORS)
    if errors is None:
        return _unread(run, "ecc")
    return judged("ecc", errors == 0, f"{plural(errors, 'uncorrected error')} since the driver was loaded")


def rows(run: RunData, metrics: Metrics) -> Check | None:
    count, unfinished = _highest(run, GpuSeries.REMAPPED_ROWS), _highest(run, GpuSeries.REMAP_UNFINISHED)
    if count is None:
        return _unread(run, "rows")
    more = ", and a remapping has failed or waits for a reset" if unfinished else ""
    return judged("rows", not unfinished, f"{plural(count, 'memory row')} remapped{more}")


def _highest(run: RunData, name: GpuSeries) -> int | None:
    values = run.used_cards[0].series[name].y if run.used_cards else ()
    return int(max(values)) if len(values) else None


def _unread(run: RunData, name: str) -> Check:
    if run.on_cpu:
        return skip(name, ON_CPU)
    return skip(name, "NVML does not report it for this card") if run.lead.steps else not_yet(run, name)
