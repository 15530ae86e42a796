"""Whether the probe saw all of a command's training. What it did not see may have been a NaN."""

from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.protocol.notices import NOT_RECORDED
from gputui.protocol.series import StepSeries
from gputui.units import plural


def restarts(run: RunData) -> int:
    """How often torchrun started the job's ranks again."""
    return max((account.attempt for account in run.accounts), default=0)


def what_was_missed(run: RunData) -> str | None:
    """The reason why the accounts do not balance, if they do not."""
    if run.damaged_lines:
        return NOT_RECORDED
    if unread := sum(account.unread_passes for account in run.accounts):
        return f"the loss could not be read in {unread:,} of its backward passes"
    if any(account.nan_weights for account in run.accounts):
        return "every loss that it trained on was finite, but it ended with NaN in its weights"
    # Where the probe sees no step at all, the printed losses are the evidence.
    if not run.from_log and (blind := sum(account.blind_updates for account in run.accounts)):
        return f"the weights were updated in steps whose loss was not seen, at least {plural(blind, 'time')}"
    if not run.ended:
        return None
    absent = [n for n in range(run.config.nnodes) if n not in run.nodes or not run.nodes[n].exit]
    if absent:
        return f"node {absent[0]} of {run.config.nnodes} never joined the run"
    # torchrun ends the ranks of an attempt that has failed, and their last steps are thrown away.
    last_attempt = restarts(run)
    for account in run.accounts:
        if not account.complete and account.attempt == last_attempt:
            who = f"rank {account.rank}" if run.world_size > 1 else f"process {account.process}"
            return f"{who} ended before it had sent all its losses"
    if not (run.from_log or last_attempt) and (
        lost := max(_lost_steps(run, rank) for rank in run.ranks.values())
    ):
        return f"the records lack {plural(lost, 'step')}"
    return None


def _lost_steps(run: RunData, rank: Rank) -> int:
    times = rank.series[StepSeries.STEP_MS]
    return int(times.span[1]) - run.steps_before - len(times) if len(times) else 0


def unwatched_ranks(run: RunData) -> str | None:
    """A sentence, if a command's other ranks have sent no step, as when they run on another machine."""
    seen = sorted(number for number, rank in run.ranks.items() if rank.steps)
    if run.traits.has_worker or not run.ended or not 0 < len(seen) < run.world_size:
        return None
    which = f"rank {seen[0]}" if len(seen) == 1 else f"{len(seen)} ranks, from rank {seen[0]} on,"
    return f"Only {which} of {run.world_size} trained here. The verdict says nothing about the others."
