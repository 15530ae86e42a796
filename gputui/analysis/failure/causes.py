"""Picks the root cause of a crash among a run's failures and exit codes, and words it."""

from msgspec.structs import replace

from gputui import events
from gputui.analysis.failure import advice, nans, recovery, stalls
from gputui.analysis.verdict import Cause
from gputui.data.run import RunData
from gputui.protocol.deaths import BY_NAME, Depth, depth_of
from gputui.protocol.stages import StageName
from gputui.units import signal_name

_SIGNAL_HINTS = {
    "SIGKILL": "That is often the kernel's OOM killer, when RAM runs out; `dmesg` would show it",
    "SIGSEGV": "That is a crash in native code; the output may have its stack",
    "SIGABRT": "Native code gave up; the output may say why",
    "SIGBUS": "That often means that /dev/shm is full",
    "SIGTERM": "Something outside gputui asked it to end, such as a scheduler",
}

_MAX_SURVIVED = 3
_ASSERTION = BY_NAME["assertion"]
"""Its exception never says which one failed. Only the output does."""
_REPORTED_LATE = ("assertion", "illegal_access")
_FIRST_STEP_STAGES = (StageName.WARMING_UP, StageName.COMPILING)


def cause(run: RunData) -> Cause | None:
    """Why the run died, if it did.

    A NaN comes first, as a crash after one is most often its consequence.
    """
    return nans.non_finite(run) or crash(run)


def was_stopped(run: RunData) -> bool:
    """Whether the user ended it. A recorder also ends a workload that has stalled or lost another node."""
    return any(node.exit and node.exit.stopped for node in run.nodes.values()) and crash(run) is None


def crash(run: RunData) -> Cause | None:
    """What ended the workload, unless it ended well or was asked to."""
    failures = sorted(recovery.fatal(run), key=_cause_order)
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
        if explanation := _explanation(run, None):
            return _from_failure(run, explanation)
        return Cause("exception", step, f"It exited with code {code} {_when(step)}. Its output may say why.")
    return None


def _cause_order(failure: events.Failure) -> tuple[bool, Depth, float]:
    # Of a root and an ordinary error the first counts: these failures have all ended a process.
    depth = max(depth_of(recovery.death_of(failure)), Depth.ORDINARY)
    return recovery.only_lost_a_peer(failure), depth, failure.t


def _explanation(run: RunData, failure: events.Failure | None) -> events.Failure | None:
    """The root cause in the job's output, if that says more than the failure that a process has reported."""
    death = recovery.death_of(failure) if failure else None
    for printed in (failure for failure in run.failures if failure.only_explains):
        root = recovery.death_of(printed)
        if failure is None or (failure.kind == "signal" and death is None):
            if root and root.depth <= Depth.ORDINARY:
                return printed
        elif death and (depth_of(root) < death.depth > Depth.ROOT or root is death is _ASSERTION):
            # The process's own record knows its rank, which the text may not give.
            is_its_own = not (printed.rank_is_printed or recovery.only_lost_a_peer(failure))
            return replace(printed, rank=failure.rank, stack=failure.stack) if is_its_own else printed
    return None


def survived_failures(run: RunData) -> list[tuple[float, str]]:
    """The time and a sentence for each of a command's failures that did not end it, or came as it stopped."""
    if not run.traits.has_own_exit_code:
        return []
    messages = []
    failures = [
        failure
        for failure in recovery.reported(run)
        if not (_follows_from_a_signal(failure) or recovery.only_lost_its_parent(run, failure))
    ]
    for failure in [failure for failure in failures if not recovery.only_lost_a_peer(failure)] or failures:
        who = f"rank {failure.rank}" if run.world_size > 1 else "a process"
        message = failure.message.rstrip(".")
        if failure.kind == "oom":
            message = f"out of memory, as {message}"
        if recovery.recovered(run, failure):
            messages.append((failure.t, f"The job went on after {who} had crashed: {message}."))
        elif run.exit and run.exit.stopped and not recovery.only_lost_a_peer(failure):
            messages.append((failure.t, f"Before it had stopped, {who} crashed: {message}."))
    if len(messages) > _MAX_SURVIVED + 1:
        more = len(messages) - _MAX_SURVIVED
        return [
            *messages[:_MAX_SURVIVED],
            (messages[-1][0], f"More processes crashed: {more:,}. See the output."),
        ]
    return messages


def _follows_from_a_signal(failure: events.Failure) -> bool:
    """torchrun raises this when it has been asked to end."""
    return failure.message.startswith("SignalException")


def _from_failure(run: RunData, failure: events.Failure) -> Cause:
    failure = _explanation(run, failure) or failure
    step, death = failure.step or _step_under_way(run, failure.rank), recovery.death_of(failure)
    message = failure.message.rstrip(".")
    many = failure.rank_is_printed or (
        len(run.ranks) > 1 and not (failure.only_explains and failure.rank == 0)
    )
    who = f"rank {failure.rank}" if many else "it"
    if failure.hidden_code:
        who = f"Rank {failure.rank}" if many else "The training process"
        hint = "although the command's own code is 0. Its output may say why"
        message = f"{who} exited with code {failure.hidden_code} {_when(step)}, {hint}"
    elif failure.kind == "oom":
        where = f" on {who}" if many else ""
        message = f"Out of memory{where} {_when(step)}: {message}"
        if death and death.what:
            message += f". That is {death.what}"
    elif death and death.what:
        message = f"{death.what} ended {who} {_when(step)}: {message}"
        if death.name in _REPORTED_LATE:
            message += ". The line shown may be a later one"
    elif failure.kind == "exception":
        message = f"An exception ended {who} {_when(step)}: {message}"
    elif failure.kind == "signal":
        message = f"{message} ended {who} {_when(step)}. {_SIGNAL_HINTS.get(message, '')}".rstrip(". ")
    stack = failure.stack
    return Cause(failure.kind, step, f"{message}.", stack, advice.for_failure(run, failure, death))


def _step_under_way(run: RunData, number: int) -> int | None:
    rank = run.ranks.get(number, run.lead)
    stepping = rank.steps or (rank.stage and rank.stage.name in _FIRST_STEP_STAGES)
    if not stepping:
        return None
    step = (rank.steps or run.steps_before) + 1
    return min(step, run.exact_steps) if run.exact_steps else step


def _when(step: int | None) -> str:
    return "before the first step" if step is None else f"at step {step:,}"
