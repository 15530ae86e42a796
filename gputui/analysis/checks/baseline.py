"""The checks that --baseline and --repeat add: slowdown, memory growth and earlier repeats."""

import statistics

from gputui.analysis.checks.outcomes import judged, not_yet, ran_all_steps, skip
from gputui.analysis.compare import settings
from gputui.analysis.compare import statistics as stats
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Check
from gputui.config.run_config import Baseline
from gputui.data.run import RunData
from gputui.units import number

_RAM_NOISE_GB = 0.1
_OTHER_MODEL_FACTOR = 2


def repeats(run: RunData, metrics: Metrics) -> Check | None:
    """The last run's verdict covers all repeats, so it must not hide one that did not pass."""
    unpassed = run.config.earlier_unpassed
    if not unpassed:
        return None
    more = f", nor did {len(unpassed) - 1} more" if len(unpassed) > 1 else ""
    return skip("repeats", f"an earlier repeat, run {unpassed[0]}, did not pass{more}")


def slowdown(run: RunData, metrics: Metrics) -> Check | None:
    baseline, limit = run.config.baseline, run.config.checks.max_slowdown_pct
    sample = settings.sample_of(metrics)
    if baseline is None or limit is None:
        return None
    if not ran_all_steps(run):
        return not_yet(run, "slowdown")
    if sample is None:
        return skip("slowdown", "no step was timed")
    samples = [*run.config.earlier, sample]
    throughput = stats.by_throughput(baseline.samples + samples)
    cost = stats.ratio(stats.speeds(samples, throughput), stats.speeds(baseline.samples, throughput))
    slower_pct = 100 * (cost.value - 1)
    detail = f"{abs(slower_pct):.1f}% {'slower' if slower_pct > 0 else 'faster'} than {baseline.id}"
    detail += " by throughput" if throughput else " by step time"
    if slower_pct <= limit and _has_another_model(run, baseline):
        return skip("slowdown", "its model is not the baseline's size, so this is other work", limit, "%")
    if cost.interval is None or len(samples) == 1:
        return judged("slowdown", slower_pct <= limit, f"{detail}, with no error bar", slower_pct, limit, "%")
    low, high = (100 * (end - 1) for end in cost.interval)
    detail += f", 95% interval {low:+.1f}% to {high:+.1f}% over {len(samples)} runs"
    if low <= limit < slower_pct:
        return skip("slowdown", f"too noisy to tell, so repeat it more often: {detail}", limit, "%")
    return judged("slowdown", low <= limit, detail, slower_pct, limit, "%")


def _has_another_model(run: RunData, baseline: Baseline) -> bool:
    """Whether a command's model is far from the baseline's in size. Many a script is called train.py."""
    sizes, before = _sizes(run), baseline.parameters
    if run.traits.has_worker or not (sizes and before):
        return False
    return not min(sizes) / _OTHER_MODEL_FACTOR <= before <= max(sizes) * _OTHER_MODEL_FACTOR


def _sizes(run: RunData) -> list[int]:
    """The trained and the total parameters. An older baseline has the frozen ones that its optimizer held."""
    return [size for size in (run.lead.facts.parameters, run.lead.facts.total_parameters) if size]


def memory_growth(run: RunData, metrics: Metrics) -> Check | None:
    baseline, limit = run.config.baseline, run.config.checks.max_mem_growth_pct
    if baseline is None or limit is None:
        return None
    if not ran_all_steps(run):
        return not_yet(run, "memory_growth")
    if run.on_cpu:
        what, now_gb, noise_gb = "RAM", metrics.peak_ram_gb, _RAM_NOISE_GB
        # A fork holds only the pages of the libraries that it has used itself, and so less RAM.
        alike = [sample for sample in baseline.samples if sample.warm_start == bool(metrics.warm_start)]
        if not alike:
            return skip("memory_growth", "only one run was a warm start, so their RAM cannot be compared")
        before = [sample.peak_ram_gb for sample in alike if sample.peak_ram_gb]
    else:
        what, now_gb, noise_gb = "VRAM", metrics.peak_mem_gb, 0
        before = [sample.peak_mem_gb for sample in baseline.samples if sample.peak_mem_gb]
    if not before or now_gb is None:
        return skip("memory_growth", f"peak {what} is not known for both runs")
    before_gb = statistics.median(before)
    growth_pct = 100 * (now_gb / before_gb - 1)
    detail = f"peak {what} went from {number(before_gb)} to {number(now_gb)} GB"
    return judged(
        "memory_growth", growth_pct <= limit or now_gb - before_gb < noise_gb, detail, growth_pct, limit, "%"
    )


def changes(run: RunData) -> str | None:
    """What differs from the baseline, once the run has said what it has."""
    baseline = run.config.baseline
    if baseline is None or not run.ended:
        return None
    differing = settings.differing(
        [baseline.settings, settings.settings_of(run.config, settings.environment_of(run))]
    )
    parameters = run.lead.facts.parameters
    if baseline.parameters and parameters and baseline.parameters not in _sizes(run):
        differing["parameters"] = [f"{baseline.parameters:,}", f"{parameters:,}"]
    listed = "; ".join(
        f"{key} {before or 'none'} to {now or 'none'}" for key, (before, now) in differing.items()
    )
    return f"Changed since the baseline: {listed}." if listed else None
