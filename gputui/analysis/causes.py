"""Why a run died."""

import signal

from gputui.runs.run import Run
from gputui.runs.verdict import Cause

_SIGNAL_HINTS = {
    "SIGKILL": "That is often the kernel's OOM killer, when RAM runs out; `dmesg` would show it",
    "SIGSEGV": "That is a crash in native code; the output may have its stack",
    "SIGABRT": "Native code gave up; the output may say why",
    "SIGBUS": "That often means that /dev/shm is full",
    "SIGTERM": "Something outside gputui asked it to end, such as a scheduler",
}


def cause(run: Run) -> Cause | None:
    """A NaN comes first, as a crash after one is most often its consequence."""
    return non_finite(run) or crash(run)


def non_finite(run: Run) -> Cause | None:
    found = []
    for number, rank in run.ranks.items():
        names = ("loss", *(rank.facts.channels or ()), "grad_norm")
        for order, name in enumerate(names):
            if first := rank.series[name].first_non_finite():
                found.append((int(first[0]), order, number, name, first[1]))
    if not found:
        return None
    step, _, number, name, value = min(found)
    what = {"loss": "The loss", "grad_norm": "The gradient norm"}.get(name, name)
    where = f" on rank {number}" if len(run.ranks) > 1 else ""
    return Cause("nan", step, f"{what} became {'NaN' if value != value else value} at step {step:,}{where}.")


def crash(run: Run) -> Cause | None:
    """What ended the workload, unless it ended well or was asked to."""
    exits = [node.exit for node in run.nodes.values() if node.exit]
    if run.failures:
        failure = min(run.failures, key=lambda record: record.t)
        step = failure.step or _step_under_way(run, failure.rank)
        message = failure.message.rstrip(".")
        if failure.kind == "oom":
            message = f"Out of memory {_when(step)}: {message}"
        elif failure.kind == "exception":
            message = f"An exception ended it {_when(step)}: {message}"
        return Cause(failure.kind, step, f"{message}.", failure.stack)
    code = next((record.code for record in exits if record.code and not record.stopped), 0)
    step = _step_under_way(run, 0)
    if code < 0:
        name = _signal_name(-code)
        hint = f" {_SIGNAL_HINTS[name]}." if name in _SIGNAL_HINTS else ""
        return Cause("signal", step, f"{name} ended it {_when(step)}.{hint}")
    if code > 0:
        return Cause("exception", step, f"It exited with code {code} {_when(step)}. Its output may say why.")
    return None


def _step_under_way(run: Run, number: int) -> int | None:
    rank = run.ranks.get(number, run.lead)
    stepping = rank.steps or (rank.stage and rank.stage.name in ("warming up", "compiling"))
    return min(rank.steps + 1, run.config.steps or rank.steps + 1) if stepping else None


def _when(step: int | None) -> str:
    return "before the first step" if step is None else f"at step {step:,}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"Signal {number}"
