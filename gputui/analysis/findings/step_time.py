"""Findings on step time: steps that get slower, and steps that now and then take far longer."""

from collections import Counter

import numpy as np

from gputui.analysis.findings.common import auto_remedy, has_rewards, work_varies
from gputui.analysis.findings.idle_gpu import input_bound
from gputui.analysis.metrics import logged, speedups, time_split, timing
from gputui.analysis.metrics.summaries import VAL_LOSS
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.data.series import Floats, Mask, Series
from gputui.protocol.series import PAUSES, Phase
from gputui.units import milliseconds, percent

_MIN_STEPS = 40
_MIN_IRREGULAR = 8
_THIRD_QUARTER_FACTOR, _LAST_QUARTER_FACTOR = 1.25, 1.5
"""How many times as long as the first quarter's steps those of a run that slows down take."""
_PERIODIC_SPIKE_FACTOR, _IRREGULAR_SPIKE_FACTOR = 2.5, 4
"""How many times as long as the usual step a spike takes. It must also lose _MIN_SPIKE_MS."""
_MIN_SPIKE_MS = 20
_LOST_PCT = 15
"""The share of the time that spikes must cost, if they are periodic, or are evaluations or checkpoints."""
_LOST_IN_A_SPARSE_LOG_PCT = 5
_LOST_IRREGULARLY_PCT = 30
_SUBJECTS = {
    Phase.EVALUATION: "evaluation",
    Phase.CHECKPOINT: "saving checkpoints",
    Phase.DATA: "waiting for data",
    Phase.OTHER: "other work between steps",
}
_ADVICE = {
    Phase.EVALUATION: "Evaluate less often, on fewer samples, or in larger batches.",
    Phase.CHECKPOINT: "Save less often, or to a faster disk.",
    Phase.DATA: "Give the DataLoader more num_workers, and persistent_workers so that they outlast an epoch.",
    Phase.OTHER: "See what else runs that often, such as drawing, sampling or a rollout.",
}


def slowing_down(run: RunData, metrics: Metrics) -> Finding | None:
    step_ms = timing.undisturbed_ms(run)
    if len(step_ms) < _MIN_STEPS or step_ms.sum() < 1000:
        return None
    step_ms = step_ms[:: (len(step_ms) // timing.SAMPLE_SIZE) | 1]
    first, second, third, last = (float(np.median(quarter)) for quarter in np.array_split(step_ms, 4))
    # Ask for two slow quarters, so that another job that starts near the end is not enough.
    is_slower = 0 < _LAST_QUARTER_FACTOR * first <= last and third >= _THIRD_QUARTER_FACTOR * first
    if not (is_slower and last >= 0.9 * second) or work_varies(run):
        return None
    return Finding(
        "slowing_down",
        f"A step took {milliseconds(first)} at first, and {milliseconds(last)} lately.",
        "The run will end later than its start promised, and it may go on slowing.",
        "Look for something that grows: a list of tensors, a kept graph, longer sequences. If nothing "
        "does, check the card's temperature and other jobs on the machine.",
    )


def step_spikes(run: RunData, metrics: Metrics) -> Finding | None:
    if len(timed := speedups.settled_ms(run)) < _MIN_STEPS:
        return None
    steps, step_ms = timed.latest(timing.SAMPLE_SIZE)
    usual_ms = float(np.median(step_ms))
    is_slow = step_ms > max(_PERIODIC_SPIKE_FACTOR * usual_ms, usual_ms + _MIN_SPIKE_MS)
    period, spiked = _recurring(steps, step_ms - usual_ms, is_slow)
    if period is None:
        spiked = step_ms > max(_IRREGULAR_SPIKE_FACTOR * usual_ms, usual_ms + _MIN_SPIKE_MS)
    if not 0 < spiked.sum() < 0.45 * len(steps):
        return None
    lost_ms = float((step_ms[spiked] - usual_ms).sum())
    # A log may print only some steps. What comes with each of its evaluations is in none of the others.
    unprinted = steps[-1] - steps[0] + 1 - len(steps) if period and run.from_log else 0
    lost_pct = 100 * lost_ms / float(step_ms.sum() + unprinted * usual_ms)
    causes = _causes(run, metrics, spiked, lost_pct)
    main_cause = next(iter(causes), None)
    if main_cause in PAUSES:
        counts = lost_pct >= _LOST_PCT and (period is not None or (lost_ms >= 1000 and spiked.sum() >= 2))
    elif period:
        counts = lost_pct >= (_LOST_IN_A_SPARSE_LOG_PCT if unprinted > len(steps) else _LOST_PCT)
    else:
        counts = lost_pct >= _LOST_IRREGULARLY_PCT and spiked.sum() >= _MIN_IRREGULAR and not work_varies(run)
    is_mostly_data = not causes or causes.get(Phase.DATA, 0) > 0.7 * lost_pct
    if not counts or (is_mostly_data and input_bound(run, metrics)):
        return None
    # An agent's rollout comes before each round of updates, and is the work itself.
    if main_cause not in (*PAUSES, Phase.DATA) and has_rewards(run):
        return None
    when = _when(period, int(spiked.sum()))
    spike_ms = float(np.median(step_ms[spiked]))
    what = f"{when}, a step takes {milliseconds(spike_ms)} in place of {milliseconds(usual_ms)}"
    if causes and set(causes) != {Phase.OTHER}:
        first, *others = causes
        shares = f"{_SUBJECTS[first]} takes {percent(causes[first])} of the time"
        shares += "".join(f", {_SUBJECTS[phase]} {percent(causes[phase])}" for phase in others)
        why = "Nothing trains meanwhile, and the median step hides that."
        advice = " ".join(_ADVICE[phase] for phase in causes)
        remedy = auto_remedy(run) if Phase.DATA in causes else None
        return Finding("step_spikes", f"{what}: {shares}.", why, advice, remedy)
    cost = f"about {percent(lost_pct)}" if unprinted else percent(lost_pct)
    why = f"Those steps cost {cost} of the time, and the median step hides them."
    return Finding("step_spikes", f"{what}.", why, _advice_without_a_cause(run, steps[spiked], period))


def _when(period: int | None, times: int) -> str:
    if period:
        return f"Every {period:,} steps"
    if times == 2:
        return "Twice"
    # So few may well keep to a period, such as an epoch's, that has not shown yet.
    return f"{times} times" if times < _MIN_IRREGULAR else f"At {times:,} irregular times"


def _recurring(steps: Floats, excess_ms: Floats, is_slow: Mask) -> tuple[int | None, Mask]:
    """The period at which most of the lost time comes, if there is one, and the steps that keep to it."""
    slow = steps[is_slow]
    if len(slow) < 3:
        return None, is_slow
    # Other slow steps may lie between two of those.
    gaps = Counter(int(gap) for apart in range(1, 6) for gap in (slow[apart:] - slow[:-apart]) if gap > 1)
    fits = []
    for period, _ in gaps.most_common(8):
        places = (steps % period).astype(int)
        worst = int(np.bincount(places[is_slow], excess_ms[is_slow]).argmax())
        # An epoch's end may slow two steps in a row.
        near = [worst, (worst - 1) % period, (worst + 1) % period] if period > 4 else [worst]
        kept = [
            place for place in near if is_slow[places == place].sum() >= max(3, 0.7 * (places == place).sum())
        ]
        if worst in kept:
            keeps_to_it = is_slow & np.isin(places, kept)
            fits.append((float(excess_ms[keeps_to_it].sum()), period, keeps_to_it))
    if fits:
        lost_ms, period, keeps_to_it = max(fits, key=lambda fit: fit[:2])
        if lost_ms >= 0.4 * excess_ms[is_slow].sum():
            return period, keeps_to_it
    # Epochs may differ a little in length, and a timer keeps no exact count of steps.
    apart = np.diff(slow)
    usual = float(np.median(apart))
    is_regular = usual > 1 and (np.abs(apart - usual) <= 0.05 * usual).mean() >= 0.7
    return round(usual) if is_regular else None, is_slow


def _causes(run: RunData, metrics: Metrics, spiked: Mask, lost_pct: float) -> dict[Phase, float]:
    """The parts that the slow steps lose their time in, the largest first, with their shares."""
    if not metrics.time_pct:
        return {}
    split = time_split.recent(run)
    slow, usual = split.of(spiked), split.of(~spiked)
    excess_ms = {phase: max(slow.mean_ms(phase) - usual.mean_ms(phase), 0) for phase in Phase}
    whole_ms = sum(excess_ms.values())
    named = [phase for phase in _SUBJECTS if excess_ms[phase] > 0.1 * whole_ms]
    if sum(excess_ms[phase] for phase in named) <= 0.4 * whole_ms:
        return {}
    return {
        phase: metrics.time_pct[phase] if phase in PAUSES else lost_pct * excess_ms[phase] / whole_ms
        for phase in sorted(named, key=excess_ms.__getitem__, reverse=True)
    }


def _advice_without_a_cause(run: RunData, steps: Floats, period: int | None) -> str:
    if period is None:
        return "Look for recompilation on new shapes, garbage collection, or a slow disk."
    if not run.from_log:
        return "See what the script does that often between two steps, such as drawing, logging or sampling."
    validation = logged.curves(run).get(VAL_LOSS) or Series()
    if len(validation) and np.mean([len(validation.values_between(at - 2, at)) > 0 for at in steps]) > 0.7:
        return f"Each comes with a validation loss. {_ADVICE[Phase.EVALUATION]}"
    return "See what runs that often: an evaluation, a checkpoint, or workers that restart each epoch."
