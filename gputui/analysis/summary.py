"""A run's key figures and its environment."""

import math

import numpy as np

from gputui.analysis import cards, energy, ranks
from gputui.runs.run import PHASES, Rank, Run
from gputui.runs.series import Floats, Series
from gputui.runs.verdict import Environment, Metrics
from gputui.units import GB

SAMPLE_SIZE = 10_000
"""While a run is live its medians come from so many steps, so that they cost no more as it grows."""
NVML_LAG_S = 0.25
"""A reading covers the moments before it, so the first ones of a window belong to the warm-up."""


def metrics(run: Run) -> Metrics:
    lead, facts = run.lead, run.lead.facts
    initial, final = lead.series["loss"].first, lead.series["loss"].last
    most = SAMPLE_SIZE if run.live and not run.ended else None
    timed, profile = lead.timed_ms.thinned(most)[1], lead.profiles.get("torch")
    median_ms, p95_ms = map(float, np.percentile(timed, [50, 95])) if len(timed) else (None, None)
    finite_grads = [rank.series["finite_grads"].y for rank in run.ranks.values()]
    throughput = _throughput(run, most)
    peak_ram_bytes = _largest([node.series["ram_bytes"] for node in run.nodes.values()])
    inference, tflops = run.config.kind == "inference", lead.series["tflops"].y
    whole = energy.used(run, (run.meta.created, run.latest_t))
    return Metrics(
        steps=lead.steps,
        timed_steps=len(lead.timed_ms),
        initial_loss=initial,
        final_loss=final,
        loss_decrease_pct=decrease_pct(initial, final),
        all_grads_finite=all(bool(y.all()) for y in finite_grads) if len(finite_grads[0]) else None,
        median_step_ms=median_ms,
        mean_step_ms=float(lead.timed_ms.y.mean()) if len(timed) else None,
        p95_step_ms=p95_ms,
        phase_ms=phase_ms(lead, most),
        throughput=throughput,
        throughput_unit=None if throughput is None else f"{facts.item or 'samples'}/s",
        peak_mem_gb=_largest([rank.series["peak_mem_gb"] for rank in run.ranks.values()]),
        peak_ram_gb=None if peak_ram_bytes is None else peak_ram_bytes / GB,
        model_load_s=facts.model_load_s,
        parameters=facts.parameters,
        weights_changed_pct=facts.weights_changed_pct,
        gpu_busy_pct=_gpu_median(run, "busy_pct"),
        gpu_sm_pct=_gpu_median(run, "sm_pct"),
        gpu_tensor_pct=_gpu_median(run, "tensor_pct"),
        gpu_power_w=_gpu_median(run, "power_w"),
        duration_s=None if run.config.file else run.latest_t - run.meta.created,
        mfu_pct=_mfu_pct(run),
        inferences_per_s=throughput / run.config.params["seq_len"] if throughput and inference else None,
        ttft_ms=_median(timed_values(lead, "ttft_ms")),
        decode_tokens_per_s=_median(timed_values(lead, "decode_tokens_per_s")),
        device_tier_gb=lead.series["device_tier_gb"].last,
        host_tier_gb=lead.series["host_tier_gb"].last,
        moved_gb=lead.series["moved_gb"].last,
        burst_tflops=facts.burst_tflops,
        sustained_tflops=_median(tflops[len(tflops) // 2 :]),
        memory_gb_per_s=facts.memory_gb_per_s,
        to_device_gb_per_s=facts.to_device_gb_per_s,
        to_host_gb_per_s=facts.to_host_gb_per_s,
        energy_j=whole.joules if whole else None,
        energy_per_step_j=_energy_per_step_j(run),
        energy_estimated=whole.estimated if whole else None,
        slowest_rank=ranks.slowest(run),
        computation_pct=profile.share_pct("computation") if profile else None,
        profile_ms=profile.split_ms if profile else {},
    )


def environment(run: Run) -> Environment:
    facts, device, host = run.lead.facts, run.lead.device, run.nodes[0].host
    return Environment(
        device=device.name or None if device else None,
        device_kind=device.kind if device and device.name else None,
        compute_capability=device.compute_capability if device else None,
        driver=host.driver if host else None,
        cuda=device.cuda if device else None,
        torch=device.torch if device else None,
        transformers=facts.transformers,
        python=device.python if device else None,
        gputui=run.meta.gputui,
        world_size=device.world_size if device else None,
        host=host.name if host else None,
        engine=facts.engine,
        dtype=facts.dtype,
        weights=facts.weights,
        backend=facts.backend,
    )


def decrease_pct(initial: float | None, final: float | None) -> float | None:
    if not initial or final is None or not (math.isfinite(initial) and math.isfinite(final)):
        return None
    return 100 * (initial - final) / abs(initial)


def timed_window(run: Run) -> tuple[float, float] | None:
    """From the start of the first timed step to the end of the last, in Unix time."""
    return _window(run.lead, *run.lead.timed_ms.span) if len(run.lead.timed_ms) else None


def undisturbed_steps(rank: Rank) -> tuple[float, float] | None:
    """The first and last of the longest stretch with no profiler.

    One leaves the card idle for seconds, and torch's slows every later kernel launch a little.
    """
    if not len(rank.timed_ms):
        return None
    (first, last), profiled = rank.timed_ms.span, rank.series["profiled"]
    edges = np.concatenate([[first - 1], profiled.between(first, last)[0], [last + 1]])
    longest = int(np.diff(edges).argmax())
    return float(edges[longest] + 1), float(edges[longest + 1] - 1)


def undisturbed_ms(rank: Rank) -> Floats:
    steps = undisturbed_steps(rank)
    return rank.timed_ms.values_between(steps[0] - 1, steps[1]) if steps else np.empty(0)


def _window(rank: Rank, first: float, last: float) -> tuple[float, float] | None:
    first_end, last_end = rank.series["time"].at(first), rank.series["time"].at(last)
    if first_end is None or last_end is None:
        return None
    return first_end - (rank.timed_ms.at(first) or 0) / 1000, last_end


def _energy_per_step_j(run: Run) -> float | None:
    steps = undisturbed_steps(run.lead)
    used = energy.used(run, _window(run.lead, *steps)) if steps else None
    return used.joules / (1 + steps[1] - steps[0]) if used and steps else None


def timed_values(rank: Rank, name: str, most: int | None = None) -> Floats:
    """A series at the steps that count for the statistics."""
    steps, values = rank.series[name].thinned(most)
    return values[rank.timed_ms.lookup(steps)[0]]


def phase_ms(rank: Rank, most: int | None) -> dict[str, float]:
    """The median time of each phase of a step. Without a forward pass there is no split to speak of."""
    timed = {phase: timed_values(rank, f"{phase}_ms", most) for phase in PHASES}
    medians = {phase: float(np.median(values)) for phase, values in timed.items() if len(values)}
    return medians if "forward" in medians else {}


def _throughput(run: Run, most: int | None) -> float | None:
    """All the work over all the time, so that slow steps count."""
    timed, items, device = run.lead.timed_ms.y, run.lead.facts.items_per_step, run.lead.device
    steps = run.lead.timed_ms.thinned(most)[0]
    samples = run.lead.series["samples"].lookup(steps)[1]
    if len(samples) > len(steps) / 2:
        items = float(samples.sum()) / len(steps)
    if not (items and timed.sum() > 0):
        return None
    return items * (device.world_size if device else 1) * 1000 / float(timed.mean())


def _mfu_pct(run: Run) -> float | None:
    facts, device, timed = run.lead.facts, run.lead.device, run.lead.timed_ms.y
    rating = cards.rating(device.name) if device else None
    if not (rating and facts.flops_per_step and facts.dtype == "bf16" and timed.sum() > 0):
        return None
    ranks_per_card = run.world_size / len({rank.device.uuid for rank in run.ranks.values() if rank.device})
    return 100 * facts.flops_per_step * ranks_per_card / (float(timed.mean()) / 1000) / (rating.tflops * 1e12)


def _largest(columns: list[Series]) -> float | None:
    return max((float(series.y.max()) for series in columns if len(series)), default=None)


def gpu_readings(run: Run, name: str) -> Floats:
    """Of the cards in use, during the timed steps."""
    steps = undisturbed_steps(run.lead)
    window = _window(run.lead, *steps) if steps else None
    if not (window and run.used_cards):
        return np.empty(0)
    start, end = window[0] + NVML_LAG_S, window[1]
    values = np.concatenate([card.series[name].values_between(start, end) for card in run.used_cards])
    return values[:: len(values) // SAMPLE_SIZE + 1]


def _gpu_median(run: Run, name: str) -> float | None:
    return _median(gpu_readings(run, name))


def _median(values: Floats) -> float | None:
    return float(np.median(values)) if len(values) else None
