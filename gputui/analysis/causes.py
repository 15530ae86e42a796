"""Why a run died."""

import math
import sys

from gputui import events
from gputui.analysis import recovery, stalls
from gputui.analysis.verdict import Cause
from gputui.config.secrets import masked_text
from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.protocol.logged import UNCOUNTED_LOSS, is_loss, is_record_so_far
from gputui.protocol.series import StepSeries
from gputui.protocol.stages import StageName
from gputui.units import signal_name

_SIGNAL_HINTS = {
    "SIGKILL": "That is often the kernel's OOM killer, when RAM runs out; `dmesg` would show it",
    "SIGSEGV": "That is a crash in native code; the output may have its stack",
    "SIGABRT": "Native code gave up; the output may say why",
    "SIGBUS": "That often means that /dev/shm is full",
    "SIGTERM": "Something outside gputui asked it to end, such as a scheduler",
}

_MOST_SURVIVED = 3
_SUBJECTS: dict[str, str] = {
    StepSeries.LOSS: "The loss",
    StepSeries.UNFINISHED_LOSS: "The loss",
    StepSeries.LOSS_SHARE: "The loss",
    UNCOUNTED_LOSS: "A backpropagated loss",
    StepSeries.GRAD_NORM: "The gradient norm",
    StepSeries.LOGIT_DRIFT: "A logit",
}
_FIRST_STEP_STAGES = (StageName.WARMING_UP, StageName.COMPILING)


def cause(run: RunData) -> Cause | None:
    """Why the run died, if it did.

    A NaN comes first, as a crash after one is most often its consequence.
    """
    return non_finite(run) or crash(run)


def non_finite(run: RunData) -> Cause | None:
    """The first NaN or inf in a series that must be finite."""
    found = []
    for number, rank in run.ranks.items():
        for order, name in enumerate(_checked_columns(run, rank)):
            series = rank.column(name)
            first = series.first_nan_after_a_number() if is_record_so_far(name) else series.first_non_finite()
            if first:
                step = _step_of(int(first[0]), name, is_ours=name not in rank.logged)
                found.append((False, step, order, number, name, first[1]))
    for record in run.non_finite:
        step = _step_of(record.step, record.name, is_ours=True)
        found.append((record.aside, step, sys.maxsize, record.rank, record.name, record.value))
    if not found:
        return None
    aside, step, _, number, name, value = min(found)
    is_ours = number not in run.ranks or name not in run.ranks[number].logged
    where = f" on rank {number}" if len(run.ranks) > 1 else ""
    if aside:
        where += " of a process that trained beside the recorded one"
    elif (printed := run.lead.series[StepSeries.PRINTED_STEP].exactly_at(step)) is not None:
        where += f" ({printed:,.0f} in the log)"
    what = _SUBJECTS.get(name, name) if is_ours else name
    return Cause(
        "nan", step, f"{what} became {'NaN' if math.isnan(value) else value} at step {step:,}{where}."
    )


def _step_of(stored_step: int, name: str, *, is_ours: bool) -> int:
    """An unfinished loss is stored with the last step that ended."""
    return stored_step + 1 if is_ours and name == StepSeries.UNFINISHED_LOSS else stored_step


def _checked_columns(run: RunData, rank: Rank) -> list[str]:
    """The columns to look for NaN in. Of two that go wrong at one step, the earlier is named."""
    losses = [name for name in rank.columns if is_loss(name)]
    return [StepSeries.LOSS, *(rank.facts.channels or ()), *losses, *run.traits.also_finite]


def stopped(run: RunData) -> bool:
    """Whether the user ended it. A recorder also ends a workload that has stalled or lost another node."""
    return any(node.exit and node.exit.stopped for node in run.nodes.values()) and crash(run) is None


def crash(run: RunData) -> Cause | None:
    """What ended the workload, unless it ended well or was asked to."""
    failures = sorted(recovery.fatal(run), key=_how_unlikely_a_cause)
    if failures and not recovery.only_lost_a_peer(failures[0]):
        return _from_failure(run, failures[0])
    if stall := stalls.fatal(run):
        return stall
    exits = [node.exit for node in run.nodes.values() if node.exit]
    if any(record.stopped for record in exits) and run.is_stopping:
        return None
    if failures:
        return _from_failure(run, failures[0])
    code = next((record.code for record in exits if record.code and not record.stopped), 0)
    if 128 < code < 160 and run.traits.has_own_exit_code:
        code = 128 - code  # A shell's way to say that a signal ended its child.
    if code < 0:
        return _from_failure(run, events.Failure(t=0, kind="signal", message=signal_name(-code)))
    step = _step_under_way(run, run.lead_number)
    if code > 0:
        return Cause("exception", step, f"It exited with code {code} {_when(step)}. Its output may say why.")
    return None


def _how_unlikely_a_cause(failure: events.Failure) -> tuple[bool, float]:
    return recovery.only_lost_a_peer(failure), failure.t


def survived(run: RunData) -> list[tuple[float, str]]:
    """The time and a sentence for each of a command's failures that did not end it, or came as it stopped."""
    if not run.traits.has_own_exit_code:
        return []
    said = []
    failures = [
        failure
        for failure in run.failures
        if not (_follows_from_a_signal(failure) or recovery.only_lost_its_parent(run, failure))
    ]
    for failure in [one for one in failures if not recovery.only_lost_a_peer(one)] or failures:
        who = f"rank {failure.rank}" if run.world_size > 1 else "a process"
        message = masked_text(failure.message).rstrip(".")
        if failure.kind == "oom":
            message = f"out of memory, as {message}"
        if recovery.recovered(run, failure):
            said.append((failure.t, f"The job went on after {who} had crashed: {message}."))
        elif run.exit and run.exit.stopped and not recovery.only_lost_a_peer(failure):
            said.append((failure.t, f"Before it had stopped, {who} crashed: {message}."))
    if len(said) > _MOST_SURVIVED + 1:
        more = len(said) - _MOST_SURVIVED
        return [*said[:_MOST_SURVIVED], (said[-1][0], f"More processes crashed: {more:,}. See the output.")]
    return said


def _follows_from_a_signal(failure: events.Failure) -> bool:
    """torchrun raises this when it has been asked to end."""
    return failure.message.startswith("SignalException")


def _from_failure(run: RunData, failure: events.Failure) -> Cause:
    step = failure.step or _step_under_way(run, failure.rank)
    message, many = masked_text(failure.message).rstrip("."), len(run.ranks) > 1
    who = f"rank {failure.rank}" if many else "it"
    if failure.hidden_code:
        who = f"Rank {failure.rank}" if many else "The training process"
        hint = "although the command's own code is 0. Its output may say why"
        message = f"{who} exited with code {failure.hidden_code} {_when(step)}, {hint}"
    elif failure.kind == "oom":
        where = f" on {who}" if many else ""
        message = f"Out of memory{where} {_when(step)}: {message}"
    elif failure.kind == "exception":
        message = f"An exception ended {who} {_when(step)}: {message}"
    elif failure.kind == "signal":
        message = f"{message} ended {who} {_when(step)}. {_SIGNAL_HINTS.get(message, '')}".rstrip(". ")
    return Cause(failure.kind, step, f"{message}.", failure.stack and masked_text(failure.stack))


def _step_under_way(run: RunData, number: int) -> int | None:
    rank = run.ranks.get(number, run.lead)
    stepping = rank.steps or (rank.stage and rank.stage.name in _FIRST_STEP_STAGES)
    if not stepping:
        return None
    return min(rank.steps + 1, run.exact_steps) if run.exact_steps else rank.steps + 1


def _when(step: int | None) -> str:
    return "before the first step" if step is None else f"at step {step:,}"
