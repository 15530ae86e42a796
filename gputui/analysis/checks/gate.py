"""The checks that --baseline adds."""

import statistics

from gputui.analysis import settings, summary
from gputui.analysis import statistics as stats
from gputui.analysis.checks.base import made, not_yet, ran_all_steps, skip
from gputui.runs.run import Run
from gputui.runs.verdict import Check, Metrics
from gputui.units import number

_RAM_NOISE_GB = 0.1


def slowdown(run: Run, metrics: Metrics) -> Check | None:
    baseline, limit, sample = (
        run.config.baseline,
        run.config.checks.max_slowdown_pct,
        settings.sample_of(metrics),
    )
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
    if cost.interval is None or len(samples) == 1:
        return made("slowdown", slower_pct <= limit, f"{detail}, with no error bar", slower_pct, limit, "%")
    low, high = (100 * (end - 1) for end in cost.interval)
    detail += f", 95% interval {low:+.1f}% to {high:+.1f}% over {len(samples)} runs"
    if low <= limit < slower_pct:
        return skip("slowdown", f"too noisy to tell, so repeat it more often: {detail}", limit, "%")
    return made("slowdown", low <= limit, detail, slower_pct, limit, "%")


def memory_growth(run: Run, metrics: Metrics) -> Check | None:
    baseline, limit = run.config.baseline, run.config.checks.max_mem_growth_pct
    if baseline is None or limit is None:
        return None
    if not ran_all_steps(run):
        return not_yet(run, "memory_growth")
    figure, what, noise_gb = (
        ("peak_ram_gb", "RAM", _RAM_NOISE_GB) if run.on_cpu else ("peak_mem_gb", "VRAM", 0)
    )
    before = [value for sample in baseline.samples if (value := getattr(sample, figure))]
    now_gb = getattr(metrics, figure)
    if not before or now_gb is None:
        return skip("memory_growth", f"peak {what} is not known for both runs")
    before_gb = statistics.median(before)
    growth_pct = 100 * (now_gb / before_gb - 1)
    detail = f"peak {what} went from {number(before_gb)} to {number(now_gb)} GB"
    return made(
        "memory_growth", growth_pct <= limit or now_gb - before_gb < noise_gb, detail, growth_pct, limit, "%"
    )


def changes(run: Run) -> str | None:
    """What differs from the baseline, once the run has said what it has."""
    baseline = run.config.baseline
    if baseline is None or not run.ended:
        return None
    differing = settings.differing(
        [baseline.settings, settings.settings_of(run.config, summary.environment(run))]
    )
    listed = "; ".join(
        f"{key} {before or 'none'} to {now or 'none'}" for key, (before, now) in differing.items()
    )
    return f"Changed since the baseline: {listed}." if listed else None
