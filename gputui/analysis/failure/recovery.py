"""Which of a command's uncaught exceptions ended its job, and which it survived.

The exit code cannot tell: a shell may hide it, and a launcher may start the job again.
"""

from gputui import events
from gputui.data.run import RunData
from gputui.protocol import deaths
from gputui.protocol.series import StepSeries

_LINGERING_S = 120
"""A helper's failure counts as the cause of an exit code only if the command ended within this time of it."""
_CLOSED_PIPE = ("EOFError", "BrokenPipeError", "ConnectionResetError")
_PRINTING_LAG_S = 1
"""A loss that was printed before a failure may be read so long after it."""


def only_lost_a_peer(failure: events.Failure) -> bool:
    """Whether a failure only follows from another rank's death, and so is not the cause."""
    death = death_of(failure)
    return death is not None and death.name in ("lost_peer", "launcher")


def death_of(failure: events.Failure) -> deaths.Death | None:
    """Its row in the table of deaths. A failure that was stored with none is looked up by its message."""
    if failure.death:
        return deaths.BY_NAME.get(failure.death)
    if failure.kind == "oom":
        return deaths.BY_NAME["card_memory"] if failure.stack else None
    return deaths.in_an_error(failure.message) if failure.kind == "exception" else None


def only_lost_its_parent(run: RunData, failure: events.Failure) -> bool:
    """Whether it is a helper's, such as an environment's process, whose pipe closed as the script left."""
    has_trained = any(account.began < failure.t for account in run.accounts)
    return has_trained and not failure.in_training and failure.message.startswith(_CLOSED_PIPE)


def reported(run: RunData) -> list[events.Failure]:
    """The failures that are evidence of a death, without those that only explain one."""
    return [failure for failure in run.failures if not failure.only_explains]


def fatal(run: RunData) -> list[events.Failure]:
    """The failures that can have ended the run."""
    if not run.traits.has_own_exit_code:
        return reported(run)
    ending = run.exit
    if ending is None or ending.stopped or not run.ended:
        return []
    found = [failure for failure in reported(run) if not recovered(run, failure)]
    if ending.code:
        # A helper that failed long before is not why the command did.
        found = [failure for failure in found if failure.in_training or failure.t > ending.t - _LINGERING_S]
    else:
        found = [failure for failure in found if not only_lost_its_parent(run, failure)]
    # A launcher's failure comes after its rank's, and under the same rank.
    latest = {
        (failure.rank, failure.in_training, only_lost_a_peer(failure)): failure
        for failure in sorted(found, key=lambda failure: failure.t)
    }
    return list(latest.values())


def recovered(run: RunData, failure: events.Failure) -> bool:
    """Whether training went on after it. After a training process's own failure, that takes a new process."""
    accounts = [account for account in run.accounts if account.rank == failure.rank]
    if failure.in_training:
        return any(account.began > failure.t for account in accounts)
    # A helper that is no rank reports as rank 0, even on a node that lacks that rank.
    if failure.rank == 0 and 0 not in run.ranks:
        accounts = run.accounts
    outlived = any(account.complete and account.t > failure.t for account in accounts)
    if outlived and run.exit and run.exit.code == 0:
        return True
    lag_s = _PRINTING_LAG_S if run.from_log and run.exit and run.exit.code else 0
    return _last_step_at(run, failure) > failure.t + lag_s


def why_work_may_be_lost(run: RunData) -> str | None:
    """Why a failure that training followed may still have cost the job a part of its work."""
    for failure in reported(run):
        later = [account for account in run.accounts if account.began > failure.t]
        was_retried = any(account.attempt or account.program == failure.program for account in later)
        if failure.in_training and later and not was_retried:
            return "a process crashed as it trained, and what trained after it had other arguments"
        if not failure.in_training and _is_a_lost_job(run, failure):
            return "one run of its script crashed before it trained, and the others had other arguments"
        if run.from_log and 0 < _last_step_at(run, failure) - failure.t < _PRINTING_LAG_S:
            return "a process crashed as the last losses were printed"
    return None


def _is_a_lost_job(run: RunData, failure: events.Failure) -> bool:
    """Whether it ended one job of a sweep, as opposed to a helper or a try that was made again."""
    programs = {account.program for account in run.accounts if account.script == failure.script}
    return failure.script is not None and bool(programs) and failure.program not in programs


def _last_step_at(run: RunData, failure: events.Failure) -> float:
    rank = run.ranks.get(failure.rank, run.lead if failure.rank == 0 else None)
    return (rank.series[StepSeries.TIME].last or 0) if rank else 0
