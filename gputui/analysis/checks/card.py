"""The checks of the card itself."""

from gputui.analysis import cards
from gputui.analysis.checks.base import ON_CPU, made, not_yet, ran_all_steps, skip
from gputui.runs.run import Run
from gputui.runs.verdict import Check, Metrics
from gputui.units import plural, quantity


def products(run: Run, metrics: Metrics) -> Check | None:
    error, series = run.lead.facts.product_error, run.lead.series
    wrong, total = series["wrong_products"].y.sum(), series["products"].y.sum()
    if error is not None and not error <= 1:
        return made("products", False, "a product differs from the CPU's by more than rounding explains")
    if wrong:
        return made(
            "products", False, f"{wrong:,.0f} of {total:,.0f} repeats of one product came out differently"
        )
    if run.on_cpu:
        return skip("products", "there is no GPU to check")
    if error is None or not total:
        return not_yet(run, "products")
    return made("products", True, f"{total:,.0f} repeats are identical, and a sample matches the CPU")


def burst(run: Run, metrics: Metrics) -> Check | None:
    return _share_of_rated(run, "burst", metrics.burst_tflops, "tflops", run.config.checks.min_burst_pct)


def sustained(run: Run, metrics: Metrics) -> Check | None:
    measured = metrics.sustained_tflops if ran_all_steps(run) else None
    return _share_of_rated(run, "sustained", measured, "tflops", run.config.checks.min_sustained_pct)


def bandwidth(run: Run, metrics: Metrics) -> Check | None:
    limit_pct = run.config.checks.min_bandwidth_pct
    return _share_of_rated(run, "bandwidth", metrics.memory_gb_per_s, "gb_per_s", limit_pct)


def _share_of_rated(
    run: Run, name: str, measured: float | None, figure: str, limit_pct: float | None
) -> Check | None:
    if limit_pct is None:
        return None
    if run.on_cpu:
        return skip(name, ON_CPU)
    if measured is None or run.lead.device is None:
        return not_yet(run, name)
    amount = quantity(measured, "TFLOP/s" if figure == "tflops" else "GB/s")
    rating = cards.rating(run.lead.device.name)
    if rating is None:
        return skip(name, f"{amount}, but this card's rated figure is not known")
    rated = getattr(rating, figure)
    share_pct = 100 * measured / rated
    return made(name, share_pct >= limit_pct, f"{amount} of a rated {rated:,g}", share_pct, limit_pct, "%")


def pcie(run: Run, metrics: Metrics) -> Check | None:
    # The widest seen, as an idle link may narrow to save power.
    width, most = (
        _highest(run, "pcie_width"),
        run.used_cards[0].info.pcie_max_width if run.used_cards else None,
    )
    if width is None or most is None:
        return _unread(run, "pcie")
    return made("pcie", width >= most, f"the link has {width} of {most} lanes")


def ecc(run: Run, metrics: Metrics) -> Check | None:
    errors = _highest(run, "ecc_errors")
    if errors is None:
        return _unread(run, "ecc")
    return made("ecc", errors == 0, f"{plural(errors, 'uncorrected error')} since the driver was loaded")


def rows(run: Run, metrics: Metrics) -> Check | None:
    count, unfinished = _highest(run, "remapped_rows"), _highest(run, "remap_unfinished")
    if count is None:
        return _unread(run, "rows")
    more = ", and a remapping has failed or waits for a reset" if unfinished else ""
    return made("rows", not unfinished, f"{plural(count, 'memory row')} remapped{more}")


def _highest(run: Run, name: str) -> int | None:
    values = run.used_cards[0].series[name].y if run.used_cards else ()
    return int(max(values)) if len(values) else None


def _unread(run: Run, name: str) -> Check:
    if run.on_cpu:
        return skip(name, ON_CPU)
    return skip(name, "NVML does not report it for this card") if run.lead.steps else not_yet(run, name)
