"""Reports on the times when steps stopped coming: each rank's stack, and the rank to blame."""

import re

from gputui import events
from gputui.analysis.verdict import Cause, StallReport
from gputui.data.run import RunData
from gputui.protocol import frames

_ANSWER_WITHIN_S = 10
_WAITING = re.compile(r"_engine_run_backward|torch/distributed/|torch/nn/parallel/|synchronize")


def stalls(run: RunData) -> list[StallReport]:
    """A report for each step that stalled, as it was last seen."""
    latest = {record.step: record for record in sorted(run.stalls, key=lambda record: record.t)}
    return [_with_stacks(run, record) for record in latest.values()]


def ongoing(run: RunData) -> StallReport | None:
    """The stall that no step has ended since."""
    steps = max(rank.steps for rank in run.ranks.values())
    return next((stall for stall in stalls(run) if stall.step > steps), None)


def fatal(run: RunData) -> Cause | None:
    record = next((record for record in run.stalls if record.fatal), None)
    if record is None:
        return None
    stall = _with_stacks(run, record)
    return Cause("stall", stall.step, f"It stalled: {describe(run, stall)}", all_stacks(run, stall))


def describe(run: RunData, stall: StallReport) -> str:
    if run.traits.is_attached:
        return f"its log has had no new step for {stall.seconds:.0f} s. It may hang, or hold its output back."
    if not run.traits.runs_here:
        return f"the log has had no new step for {stall.seconds:.0f} s. The job may have died."
    number = _culprit(run, stall)
    stack = stall.stacks[number]
    who = f"rank {number}" if len(stall.stacks) > 1 else "it"
    where = (
        f"was at {_place(stack)}" if stack else "did not answer, so it is suspended or stuck in native code"
    )
    return f"step {stall.step:,} had not ended after {stall.seconds:.0f} s, and {who} {where}."


def all_stacks(run: RunData, stall: StallReport) -> str:
    """The stacks of all ranks as one text. The culprit's comes last, where a reader looks first."""
    order = sorted(stall.stacks, key=lambda number: number == _culprit(run, stall))
    return "".join(f"Rank {number}:\n" + (stall.stacks[number] or "  no answer\n") for number in order)


def _with_stacks(run: RunData, record: events.Stall) -> StallReport:
    stacks: dict[int, str | None] = {}
    for number, rank in sorted(run.ranks.items()):
        answers = [stack for stack in rank.stacks if abs(stack.t - record.t) < _ANSWER_WITHIN_S]
        stacks[number] = min(answers, key=lambda stack: abs(stack.t - record.t)).text if answers else None
    return StallReport(record.step, record.seconds, stacks)


def _culprit(run: RunData, stall: StallReport) -> int:
    """The rank that is silent, or else is not waiting for the others, or else is furthest behind."""

    def suspicion_order(number: int) -> tuple[bool, bool, int]:
        stack = stall.stacks[number]
        innermost = (stack or "").rpartition('  File "')[2]
        return stack is not None, _WAITING.search(innermost) is not None, run.ranks[number].steps

    return min(stall.stacks, key=suspicion_order)


def _place(stack: str) -> str:
    """The innermost line that is not a library's, if there is one."""
    found = frames.in_text(stack)
    return str(frames.innermost_users(found) or found[-1]) if found else "an unknown line"
