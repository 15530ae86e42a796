"""Why a run died."""

import re

from gputui import events
from gputui.analysis import stalls
from gputui.config.secrets import masked_text
from gputui.runs.run import Run
from gputui.runs.verdict import Cause
from gputui.units import signal_name

_SIGNAL_HINTS = {
    "SIGKILL": "That is often the kernel's OOM killer, when RAM runs out; `dmesg` would show it",
    "SIGSEGV": "That is a crash in native code; the output may have its stack",
    "SIGABRT": "Native code gave up; the output may say why",
    "SIGBUS": "That often means that /dev/shm is full",
    "SIGTERM": "Something outside gputui asked it to end, such as a scheduler",
}


_PEER_LOST = re.compile(
    r"gloo|NCCL|Dist\w*Error|Connection (closed|reset)|Broken pipe|ChildFailedError|CalledProcessError",
    re.IGNORECASE,
)


_LINGERING_S = 120


def cause(run: Run) -> Cause | None:
    """A NaN comes first, as a crash after one is most often its consequence."""
    return non_finite(run) or crash(run)


def non_finite(run: Run) -> Cause | None:
    found = []
    for number, rank in run.ranks.items():
        names = ["loss", *(rank.facts.channels or ()), "grad_norm", "logit_drift"]
        if run.config.workload is None:
            # Under fp16 a gradient norm overflows routinely, and the step is skipped.
            names = ["loss", *(name for name in rank.series if "loss" in name)]
        for order, name in enumerate(names):
            if first := rank.series[name].first_non_finite():
                found.append((int(first[0]), order, number, name, first[1]))
    if not found:
        return None
    step, _, number, name, value = min(found)
    what = {"loss": "The loss", "grad_norm": "The gradient norm", "logit_drift": "A logit"}.get(name, name)
    where = f" on rank {number}" if len(run.ranks) > 1 else ""
    if name == "unfinished_loss":
        what, step = "The loss", step + 1
    if (printed := run.lead.series["printed_step"].exactly_at(step)) is not None:
        where += f" ({printed:,.0f} in the log)"
    return Cause("nan", step, f"{what} became {'NaN' if value != value else value} at step {step:,}{where}.")


def stopped(run: Run) -> bool:
    """Whether the user ended it. A recorder also ends a workload that has stalled or lost another node."""
    return any(node.exit and node.exit.stopped for node in run.nodes.values()) and crash(run) is None


def crash(run: Run) -> Cause | None:
    """What ended the workload, unless it ended well or was asked to."""
    failures = sorted(_fatal_failures(run), key=lambda record: (_only_lost_a_peer(record), record.t))
    if failures and not _only_lost_a_peer(failures[0]):
        return _from_failure(run, failures[0])
    if stall := stalls.fatal(run):
        return stall
    exits = [node.exit for node in run.nodes.values() if node.exit]
    if any(record.stopped for record in exits) and run.folder.stop_requested():
        return None
    if failures:
        return _from_failure(run, failures[0])
    code = next((record.code for record in exits if record.code and not record.stopped), 0)
    if 128 < code < 160 and run.config.command:
        code = 128 - code  # A shell's way to say that a signal ended its child.
    if code < 0:
        return _from_failure(run, events.Failure(t=0, kind="signal", message=signal_name(-code)))
    step = _step_under_way(run, 0)
    if code > 0:
        return Cause("exception", step, f"It exited with code {code} {_when(step)}. Its output may say why.")
    return None


def _fatal_failures(run: Run) -> list[events.Failure]:
    """A user's command may run helpers that fail, and go on."""
    ending = run.nodes[0].exit
    if not run.config.command:
        return run.failures
    if ending is None or ending.code == 0 or ending.stopped:
        return []
    last_step_at = (
        min(rank.series["time"].last or 0 for rank in run.ranks.values()) if not run.from_log else 0
    )
    recent = [f for f in run.failures if f.t > max(last_step_at, ending.t - _LINGERING_S)]
    # A launcher's failure comes after its rank's, and under the same rank.
    by_rank = {(f.rank, _only_lost_a_peer(f)): f for f in sorted(recent, key=lambda failure: failure.t)}
    return list(by_rank.values())


def _only_lost_a_peer(failure: events.Failure) -> bool:
    """When one rank dies the others fail too, and their errors are not the cause."""
    return failure.kind == "exception" and _PEER_LOST.search(failure.message) is not None


def _from_failure(run: Run, failure: events.Failure) -> Cause:
    step = failure.step or _step_under_way(run, failure.rank)
    message, many = masked_text(failure.message).rstrip("."), len(run.ranks) > 1
    who = f"rank {failure.rank}" if many else "it"
    if failure.kind == "oom":
        message = f"Out of memory{f' on {who}' * many} {_when(step)}: {message}"
    elif failure.kind == "exception":
        message = f"An exception ended {who} {_when(step)}: {message}"
    elif failure.kind == "signal":
        message = f"{message} ended {who} {_when(step)}. {_SIGNAL_HINTS.get(message, '')}".rstrip(". ")
    return Cause(failure.kind, step, f"{message}.", failure.stack and masked_text(failure.stack))


def _step_under_way(run: Run, number: int) -> int | None:
    rank = run.ranks.get(number, run.lead)
    stepping = rank.steps or (rank.stage and rank.stage.name in ("warming up", "compiling"))
    last = run.config.steps if run.config.workload else None
    return min(rank.steps + 1, last or rank.steps + 1) if stepping else None


def _when(step: int | None) -> str:
    return "before the first step" if step is None else f"at step {step:,}"
