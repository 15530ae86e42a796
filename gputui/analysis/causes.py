"""Why a run died."""

import math

from gputui import events
from gputui.analysis import stalls
from gputui.analysis.verdict import Cause
from gputui.config.secrets import masked_text
from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.protocol.failures import says_a_peer_was_lost
from gputui.protocol.logged import is_loss, is_record_so_far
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


_LINGERING_S = 120
"""A command's failure counts as its cause only if the command ended within this time of it."""
_SUBJECTS: dict[str, str] = {
    StepSeries.LOSS: "The loss",
    StepSeries.UNFINISHED_LOSS: "The loss",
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
                found.append((int(first[0]), order, number, name, first[1]))
    if not found:
        return None
    step, _, number, name, value = min(found)
    is_ours = name not in run.ranks[number].logged
    if is_ours and name == StepSeries.UNFINISHED_LOSS:
        step += 1  # It is stored with the last step that ended.
    where = f" on rank {number}" if len(run.ranks) > 1 else ""
    if (printed := run.lead.series[StepSeries.PRINTED_STEP].exactly_at(step)) is not None:
        where += f" ({printed:,.0f} in the log)"
    what = _SUBJECTS.get(name, name) if is_ours else name
    return Cause(
        "nan", step, f"{what} became {'NaN' if math.isnan(value) else value} at step {step:,}{where}."
    )


def _checked_columns(run: RunData, rank: Rank) -> list[str]:
    """The columns to look for NaN in. Of two that go wrong at one step, the earlier is named."""
    losses = [name for name in rank.columns if is_loss(name)]
    return [StepSeries.LOSS, *(rank.facts.channels or ()), *losses, *run.traits.also_finite]


def stopped(run: RunData) -> bool:
    """Whether the user ended it. A recorder also ends a workload that has stalled or lost another node."""
    return any(node.exit and node.exit.stopped for node in run.nodes.values()) and crash(run) is None


def crash(run: RunData) -> Cause | None:
    """What ended the workload, unless it ended well or was asked to."""
    failures = sorted(_fatal_failures(run), key=lambda record: (_only_lost_a_peer(record), record.t))
    if failures and not _only_lost_a_peer(failures[0]):
        return _from_failure(run, failures[0])
    if stall := stalls.fatal(run):
        return stall
    exits = [node.exit for node in run.nodes.values() if node.exit]
    if any(record.stopped for record in exits) and run.stop_requested:
        return None
    if failures:
        return _from_failure(run, failures[0])
    code = next((record.code for record in exits if record.code and not record.stopped), 0)
    if 128 < code < 160 and run.traits.has_own_exit_code:
        code = 128 - code  # A shell's way to say that a signal ended its child.
    if code < 0:
        return _from_failure(run, events.Failure(t=0, kind="signal", message=signal_name(-code)))
    step = _step_under_way(run, 0)
    if code > 0:
        return Cause("exception", step, f"It exited with code {code} {_when(step)}. Its output may say why.")
    return None


def _fatal_failures(run: RunData) -> list[events.Failure]:
    """The failures that can have ended the run. A user's command may run helpers that fail, and go on."""
    ending = run.nodes[0].exit
    if not run.traits.has_own_exit_code:
        return run.failures
    if ending is None or ending.code == 0 or ending.stopped:
        return []
    step_ends = [rank.series[StepSeries.TIME].last or 0 for rank in run.ranks.values()]
    last_step_at = 0 if run.from_log else min(step_ends)
    recent = [f for f in run.failures if f.t > max(last_step_at, ending.t - _LINGERING_S)]
    # A launcher's failure comes after its rank's, and under the same rank.
    by_rank = {(f.rank, _only_lost_a_peer(f)): f for f in sorted(recent, key=lambda failure: failure.t)}
    return list(by_rank.values())


def _only_lost_a_peer(failure: events.Failure) -> bool:
    """Whether a failure only follows from another rank's death, and so is not the cause."""
    return failure.kind == "exception" and says_a_peer_was_lost(failure.message)


def _from_failure(run: RunData, failure: events.Failure) -> Cause:
    step = failure.step or _step_under_way(run, failure.rank)
    message, many = masked_text(failure.message).rstrip("."), len(run.ranks) > 1
    who = f"rank {failure.rank}" if many else "it"
    if failure.kind == "oom":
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
