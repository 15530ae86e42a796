"""Findings on the machine: a card that is unused, throttled, shared or slow, and a straggling rank."""

import statistics

import numpy as np

from gputui.analysis.findings.common import at_line
from gputui.analysis.metrics import cards, power, timing
from gputui.analysis.metrics.reference import against_reference
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.hardware.references import Reference
from gputui.protocol.notices import Topic
from gputui.protocol.series import GpuSeries
from gputui.units import card_name, in_words, milliseconds, number, percent, quantity

_FAR_BELOW_PCT = 80
_FAR_BELOW_WITHOUT_A_GRAPH_PCT = 50
"""An eager step is as fast as the host's CPU, and healthy hosts differ a lot."""
_STRAGGLER_FACTOR = 1.5
"""How many times as long as the others a straggler takes outside the backward pass."""
_WAITING_FOR_A_STRAGGLER_PCT = 20


def gpu_unused(run: RunData, metrics: Metrics) -> Finding | None:
    device, facts = run.lead.device, run.lead.facts
    # Only the probe says whether the CPU was chosen, so presets and older runs have no such finding.
    if not (run.on_cpu and device and run.cards) or facts.cpu_by_choice is not False:
        return None
    advice = "Move the model and each batch with .to('cuda'). If torch sees no GPU, run `gputui doctor`."
    if device.cuda is None:
        advice = f"torch {device.torch} is built without CUDA. Install a build that has it."
    card = next(iter(run.cards.values()))
    return Finding(
        "gpu_unused",
        f"It trains on the CPU{at_line(facts.backward_line)}, although the machine has a GPU "
        f"({card_name(card.info.name)}).",
        "Most models train many times as fast on a GPU.",
        f"{advice} If the CPU is meant, set CUDA_VISIBLE_DEVICES to nothing.",
    )


def throttled(run: RunData, metrics: Metrics) -> Finding | None:
    window = timing.busy_window(run)
    for card in run.used_cards:
        if window and (reasons := power.sustained_slowdowns(card, window)):
            vitals = [
                f"{np.median(values):.0f} {name.unit}"
                for name in (GpuSeries.CLOCK_MHZ, GpuSeries.TEMPERATURE_C, GpuSeries.POWER_W)
                if len(values := card.series[name].values_between(*window))
            ]
            return Finding(
                "throttled",
                f"GPU {card.info.index} is held back by {' and '.join(reasons)}"
                + (f", at {', '.join(vitals)}." if vitals else "."),
                "It lowers its clock to protect itself, and every step pays for that.",
                "Check its cooling and its power supply. On a rented machine, ask for another.",
            )
    return None


def shared_gpu(run: RunData, metrics: Metrics) -> Finding | None:
    window = timing.busy_window(run)
    if not window:
        return None
    for card in run.used_cards:
        listed = card.series[GpuSeries.PROCESSES].values_between(*window)
        own = card.series[GpuSeries.OWN_PROCESSES].values_between(*window)
        if len(listed) < 2 or len(listed) != len(own):
            continue
        known = bool(own.any())
        # Where ids cannot be matched, any rank of this machine may have a context on the card.
        others = int(np.median(listed - (own if known else run.world_size // run.config.nnodes)))
        if others > 0:
            who = "1 other process" if others == 1 else f"{others} other processes"
            return Finding(
                "shared_gpu",
                f"GPU {card.info.index} is shared with {who}{'' if known else ' (owner unknown)'}.",
                "They compete for its time and memory, so this run's speed and readings are not its own.",
                "Find them on gputui's home screen, or take a free card with CUDA_VISIBLE_DEVICES.",
            )
    return None


def lagging_card(run: RunData, metrics: Metrics) -> Finding | None:
    if not (lags := cards.lags(run)):
        return None
    worst, title = lags[0], lags[0].card.title
    others = [lag.card.title for lag in lags[1:]]
    more = f" Also slow: {in_words(others)}." if others else ""
    return Finding(
        "lagging_card",
        f"{title[0].upper()}{title[1:]} lags the rest: {number(worst.value)} {worst.unit}, against "
        f"{number(worst.others)}.{more}",
        f"A job on several cards goes at the pace of the slowest, here {percent(worst.share_pct)}.",
        "Look at its temperature, its power limit and other jobs on it. Leave it out with "
        "CUDA_VISIBLE_DEVICES or, on a rented machine, ask for another.",
    )


def straggler(run: RunData, metrics: Metrics) -> Finding | None:
    work = timing.work_by_rank(run)
    if len(work) < 2 or metrics.timed_steps < 20 or not metrics.median_step_ms:
        return None
    slowest = max(work, key=work.__getitem__)
    slow_ms = work.pop(slowest)
    usual_ms = statistics.median(work.values())
    waiting_pct = 100 * (slow_ms - usual_ms) / metrics.median_step_ms
    if (
        slow_ms < max(_STRAGGLER_FACTOR * usual_ms, usual_ms + 2)
        or waiting_pct < _WAITING_FOR_A_STRAGGLER_PCT
    ):
        return None
    return Finding(
        "straggler",
        f"Rank {slowest} takes {milliseconds(slow_ms)} outside the backward pass, and the others "
        f"{milliseconds(usual_ms)}.",
        f"All ranks wait for it, for {percent(min(waiting_pct, 100))} of each step.",
        "Look for work that only it does, such as logging, and for larger batches or a slower card there.",
    )


def below_reference(run: RunData, metrics: Metrics) -> Finding | None:
    against = against_reference(run, metrics.median_step_ms, metrics.sustained_tflops)
    if against is None:
        return None
    reference, speed_pct = against
    if speed_pct >= (_FAR_BELOW_WITHOUT_A_GRAPH_PCT if reference.engine == "eager" else _FAR_BELOW_PCT):
        return None
    figures = f"a step takes {milliseconds(metrics.median_step_ms)}, not {milliseconds(reference.step_ms)}"
    advice = "Run the gpu-check preset. If the card passes, look at other jobs on it, and at the host's CPU."
    if reference.tflops:
        figures = f"{quantity(metrics.sustained_tflops, 'TFLOP/s')}, not {reference.tflops:.0f}"
        advice = (
            "Look at its power limit, its cooling and other jobs on it. If it is rented, ask for another."
        )
    differences = _differences(run, reference)
    return Finding(
        "below_reference",
        f"It runs at {percent(speed_pct)} of the reference for this card: {figures}.",
        f"The same preset was measured on another {card_name(reference.work.card)}"
        + (f". Here {in_words(differences)}." if differences else ", with the same torch."),
        advice,
    )


def _differences(run: RunData, reference: Reference) -> list[str]:
    """What is known to be unlike the reference's run, and could cost speed."""
    found, device = [], run.lead.device
    if run.has_notice(Topic.ENGINE_FALLBACK):
        found.append("the step has no CUDA graph")
    limit_w = run.used_cards[0].info.power_limit_w if run.used_cards else None
    if limit_w and reference.power_limit_w and limit_w < reference.power_limit_w:
        found.append(f"the power limit is {limit_w:.0f} W (not {reference.power_limit_w:.0f})")
    versions = {
        "torch": (device.torch if device else None, reference.torch),
        "transformers": (run.lead.facts.transformers, reference.transformers),
    }
    found += [f"{name} is {here} (not {there})" for name, (here, there) in versions.items() if here != there]
    return found
