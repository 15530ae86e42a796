"""Which speed-ups to time, in what order, and which to keep.

It reads no clock. It is a generator that sets the switchboard and is sent the step time that results, so it
can be run on made-up times. What it yields is how many seconds to let pass before the timing starts.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable

from gputui.protocol.facts import Facts
from gputui.protocol.speedups import TIMED_BY_AUTO, TRIED_BY_AUTO, SpeedUp, in_order
from gputui.speedups import switches
from gputui.speedups.choice.timing import StepTime
from gputui.speedups.switchboard import Switchboard

Plan = Generator[float, StepTime, None]

_NEVER_PAUSED = switches.SPEEDUPS | (TRIED_BY_AUTO - TIMED_BY_AUTO)
_FOR_DATA = frozenset({SpeedUp.WORKERS, SpeedUp.CACHE_DATA})
_SUSPECTS = (
    SpeedUp.REPLAY,
    SpeedUp.CACHE_DATA,
    SpeedUp.WORKERS,
    SpeedUp.NO_CHECKPOINTING,
    SpeedUp.FUSED_OPTIMIZER,
)
_SURE_GAIN = 0.5
_WORTH_A_NEW_LAYOUT = 0.03
_PLAIN_TO_SEE, _CLEAR_LOSS, _CHANGE = 0.03, 0.05, 0.2
_SHARE_FOR_PLAIN_STEPS = 0.02
"""Of the run's time, for timing them again."""
_FIRST_WAIT_S, _LONGEST_WAIT_S = 2.0, 600.0
_WAIT_IF_NAMED_S = 60.0


def for_auto(board: Switchboard) -> Plan:
    plain, best = yield from choose(board)
    yield from _keep_timing(board, plain, best)


def choose(board: Switchboard) -> Generator[float, StepTime, tuple[StepTime, StepTime]]:
    """Gives the plain step time, and that with what it has kept.

    All are tried together, as most pay only together: a faster step then waits for its data. The plain steps
    are timed after those, since many a job is slow at first, as while a disk's cache is cold.
    """
    board.paused = {SpeedUp.CHANNELS_LAST} - board.named
    best = plain = yield 0
    if _timed(board):
        plain = yield from time_the_plain_steps(board)
        if not best.beats(plain, _SURE_GAIN):
            best = min(best, (yield 0))
    if best.beats(plain):
        _report(board, plain, best)
    board.paused = set()
    # Before the suspects: with faster kernels, the GPU may begin to wait for the host or for data.
    if SpeedUp.CHANNELS_LAST in (board.applicable & board.wanted) - board.named:
        with_it = yield 0
        if with_it.beats(best, _WORTH_A_NEW_LAYOUT):
            best = with_it
        else:
            board.drop(SpeedUp.CHANNELS_LAST, no_faster(with_it, best))
    for suspect in _SUSPECTS:
        # Graphs take memory, so they have to show their own gain.
        is_in_doubt = not best.beats(plain, _SURE_GAIN if suspect is SpeedUp.REPLAY else 0.01)
        if is_in_doubt and suspect in _timed(board):
            without = plain
            if _timed(board) != {suspect}:
                board.paused.add(suspect)
                without = yield 0
                board.paused.remove(suspect)
                if not best.beats(without):  # The job itself may have become faster meanwhile.
                    best = min(best, (yield 0))
            if not best.beats(without):
                board.drop(suspect, no_faster(best, without))
                best = without
    if not best.beats(plain):
        _drop(board, _timed(board), no_faster(best, plain))
    board.say_what_is_left_out()
    return plain, best


def for_named(board: Switchboard) -> Plan:
    """They start at once. A long job is later timed without them, for a few steps."""
    with_them = yield _WAIT_IF_NAMED_S
    if timed := board.in_use - _NEVER_PAUSED - _FOR_DATA:
        board.paused = set(timed)
        without = yield 0
        board.paused = set()
        with_them = min(with_them, (yield 0))
        if without.beats(with_them, _CLEAR_LOSS):
            _drop(board, timed, no_faster(with_them, without))


def _keep_timing(board: Switchboard, plain: StepTime, best: StepTime) -> Plan:
    """The gain becomes more exact. If the job changes, both of its times are taken anew.

    A shared machine has slow moments. So a change has to show twice, and the plain steps are timed twice.
    """
    wait_s, since_plain_s, reported = _FIRST_WAIT_S, 0.0, best
    changed_windows, is_plain_confirmed = 0, False
    while True:
        _report(board, plain, reported)
        was_sped_up = bool(_timed(board))
        latest = yield wait_s
        since_plain_s += wait_s
        wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
        if not _timed(board):
            continue
        if was_sped_up and _is_alike(latest, best) and not plain.beats(latest):
            changed_windows = 0
            reported = best = best.pooled(latest)
        elif was_sped_up and not changed_windows:
            changed_windows, wait_s = 1, _FIRST_WAIT_S
            continue
        else:
            changed_windows += 1
            reported = max(best, latest)  # Until it is timed plain, a change can only lower the gain.
        lost_by_plain_steps_s = plain.steps * (plain.mean_ms - latest.mean_ms) / 1000
        is_affordable = not was_sped_up or lost_by_plain_steps_s <= _SHARE_FOR_PLAIN_STEPS * since_plain_s
        if is_affordable and (changed_windows or not is_plain_confirmed):
            new_plain = yield from time_the_plain_steps(board)
            latest = min(latest, (yield 0))
            if not latest.beats(new_plain):
                _drop(board, _timed(board), no_faster(latest, new_plain))
            is_plain_confirmed = not changed_windows
            if changed_windows:
                plain, reported, best, wait_s = new_plain, latest, latest, _FIRST_WAIT_S
            plain, since_plain_s, changed_windows = min(plain, new_plain), 0, 0


def _timed(board: Switchboard) -> set[SpeedUp]:
    """Those in use that the plain steps do without."""
    return board.in_use & TIMED_BY_AUTO - board.cannot_pause


def _is_alike(one: StepTime, other: StepTime) -> bool:
    return not (one.beats(other, _CHANGE) or other.beats(one, _CHANGE))


def time_the_plain_steps(board: Switchboard) -> Generator[float, StepTime, StepTime]:
    before, board.paused = board.paused, set(TIMED_BY_AUTO)
    plain = yield 0
    board.paused = before
    return plain


def _report(board: Switchboard, plain: StepTime, best: StepTime) -> None:
    sped_up_ms = best.mean_ms if _timed(board) else 0
    board.job.facts(Facts(plain_step_ms=plain.mean_ms, sped_up_step_ms=sped_up_ms))


def _drop(board: Switchboard, speedups: Iterable[SpeedUp], reason: str) -> None:
    for speedup in in_order(speedups):
        board.drop(speedup, reason)


def no_faster(with_it: StepTime, without: StepTime) -> str:
    times = f"a step took {with_it.mean_ms:,.4g} ms with it, and {without.mean_ms:,.4g} without"
    looks_faster = with_it.mean_ms * (1 + _PLAIN_TO_SEE) < without.mean_ms
    return f"{times}, which is within their noise" if looks_faster else times
