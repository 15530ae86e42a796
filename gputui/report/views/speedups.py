"""What a run's speed-ups gained, and when each came or went."""

from gputui.analysis.metrics import speedups
from gputui.analysis.verdict import Verdict
from gputui.data.run import RunData
from gputui.protocol.speedups import AUTO, TIMED_BY_AUTO, TRIED_BY_AUTO, SpeedUp
from gputui.report.text.lines import Line, strong, text
from gputui.units import in_words, number

_FOR_MODELS = frozenset({SpeedUp.ATTENTION, SpeedUp.NO_CHECKPOINTING, SpeedUp.CHANNELS_LAST, SpeedUp.REPLAY})
"""Those of auto's that a comparison of outputs and gradients says something about."""


def times(ratio: float) -> str:
    return f"{ratio_text(ratio, like=ratio)}×"


def ratio_text(ratio: float, like: float) -> str:
    """With as many decimals as a ratio of the size of `like` gets."""
    return f"{ratio:.2f}" if like < 2 else f"{ratio:.1f}"


def gain(verdict: Verdict) -> Line:
    """What `auto` measured. It is empty if there is nothing to say."""
    metrics, names = verdict.metrics, verdict.environment.speedups
    if metrics.speedup is None:
        is_untimed = AUTO in verdict.config.speedups and TIMED_BY_AUTO.intersection(names)
        return text(f"Too few steps to time the gain of {in_words(names)}.") if is_untimed else []
    is_faster = round(metrics.speedup, 2) > 1
    found = strong(f"{times(metrics.speedup)} faster", "good") if is_faster else strong("No faster", "warn")
    words = f": {number(metrics.plain_step_ms)} → {number(metrics.sped_up_step_ms)} ms a step"
    if timed := [name for name in names if name in TRIED_BY_AUTO]:
        words += f", with {in_words(timed)}"
    if others := [name for name in names if name not in TRIED_BY_AUTO]:
        words += f", on top of {in_words(others)}"
    sentences = [f"{words}."]
    if metrics.speedup_checks and _FOR_MODELS.intersection(names):
        sentences.append("Outputs and gradients match.")
    if SpeedUp.WORKERS in names:
        sentences.append("Any random augmentation draws differently.")
    return found + text(" ".join(sentences))


def beginnings(run: RunData) -> list[str]:
    """A sentence for each speed-up that has been used. One that is turned off has its notice."""
    began = sorted(speedups.first_steps(run).items(), key=lambda pair: pair[1])
    return [f"{name} began at step {step:,}." for name, step in began]
