"""A preset that is far slower than it was measured to be on the same kind of card."""

from gputui.analysis.metrics.table import Metrics
from gputui.analysis.reference import against_reference
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.hardware.references import Reference
from gputui.protocol.notices import Topic
from gputui.units import card_name, in_words, milliseconds, percent, quantity

_FAR_BELOW_PCT = 80
_FAR_BELOW_WITHOUT_A_GRAPH_PCT = 50
"""An eager step is as fast as the host's CPU, and healthy hosts differ a lot."""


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
