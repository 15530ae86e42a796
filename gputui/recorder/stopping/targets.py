"""Which of a command's processes a stop is meant for, and which signal each of them can answer."""

import os
import signal
from itertools import pairwise
from typing import NamedTuple

from psutil import Process

from gputui.recorder import processes
from gputui.recorder.processes import ancestors, catches, is_python, is_shell, outermost, torchrun_of

_SIGNS_OF_SPAWNING = ("from multiprocessing.", "loky.backend.popen_loky")
"""In the command line of a worker of multiprocessing's or of joblib's."""


class StopPlan(NamedTuple):
    signals: dict[Process, signal.Signals]
    """What to send at once."""
    awaited: list[Process]
    """The processes that may be saving from then on."""
    halted: list[Process]
    """Wrappers that would take a program that saves and exits with 0 as done, and go on to the next."""
    drivers: list[Process]
    """The Pythons that started a program. They are asked once it has left, as they might kill it."""


def likely_programs(candidates: list[Process]) -> list[Process]:
    """Where no process is known to train: those that are neither a wrapper nor a helper."""
    candidates = [process for process in candidates if not processes.is_torchs_worker(process)]
    pythons = list(filter(is_python, candidates))
    ranks = list(filter(torchrun_of, pythons))
    # A shell's `tee` must go on until the program has said its last word.
    others = [
        process for process in candidates if not is_shell(process) and processes.name_of(process) != "tee"
    ]
    shells = [process for process in candidates if is_shell(process) and _handles_sigterm(process)]
    return outermost(ranks or pythons) or [*outermost(others), *shells] or candidates


def plan_for(programs: list[Process], relays_pipe: str) -> StopPlan:
    """`relays_pipe` is the job's own stdout, as /proc names it."""
    asked = [program for program in programs if not _is_left_to_a_handler(program, programs)]
    # Like Ctrl+C, it also reaches the script whose multiprocessing started them, which may be what saves.
    asked += {parent for program in programs if (parent := _forked_from(program)) and parent not in programs}
    signals = {}
    for program in asked:
        number = signal_for(program)
        # torchrun passes SIGINT on. Sent directly, it would end all ranks once the first had raised.
        signals[(torchrun_of(program) or program) if number == signal.SIGINT else program] = number
    launchers = set(map(torchrun_of, programs))
    above = {parent for program in programs for parent in ancestors(program)} - {
        *programs,
        *asked,
        *launchers,
    }
    drivers = [parent for parent in above if is_python(parent) and catches(parent, signal.SIGINT)]
    # A driver that reads a program's output must go on reading.
    quiet_drivers = [] if any(_is_piped_within_the_job(other, relays_pipe) for other in programs) else drivers
    return StopPlan(signals, asked, [*filter(is_shell, above), *quiet_drivers], drivers)


def signal_for(process: Process) -> signal.Signals:
    """SIGTERM if it has a handler for that. Otherwise SIGINT, which Python raises as KeyboardInterrupt."""
    return (
        signal.SIGINT if catches(process, signal.SIGINT) and not _handles_sigterm(process) else signal.SIGTERM
    )


def needs_probe_interrupt(process: Process) -> bool:
    """Whether SIGINT would do nothing, and SIGTERM end it unsaved. A shell script's `&` leaves it so."""
    has_chosen = _handles_sigterm(process) or processes.ignores(process, signal.SIGTERM)
    return processes.ignores(process, signal.SIGINT) and not has_chosen


def _handles_sigterm(process: Process) -> bool:
    return catches(process, signal.SIGTERM)


def _is_left_to_a_handler(program: Process, programs: list[Process]) -> bool:
    """Whether another rank of the same job answers for it.

    Lightning's first rank passes SIGTERM on to those it has started. And where only rank 0 has a handler,
    the death of the others would cut its save short.
    """
    above = ancestors(program)
    handlers = [other for other in programs if other != program and _handles_sigterm(other)]
    if any(handler in above for handler in handlers):
        return True
    parent = next(filter(is_python, above), None)
    has_a_sibling = parent is not None and any(parent in ancestors(handler) for handler in handlers)
    return has_a_sibling and not _handles_sigterm(program)


def _forked_from(process: Process) -> Process | None:
    """The script that started it through multiprocessing, if one did."""
    chain = [process, *ancestors(process)]
    for child, parent in pairwise(chain):
        words = processes.cmdline_of(child)
        is_spawned = any(sign in word for word in words for sign in _SIGNS_OF_SPAWNING)
        if words != processes.cmdline_of(parent) and not is_spawned:
            return None if child == process else child
    return None if len(chain) == 1 else chain[-1]


def _is_piped_within_the_job(process: Process, relays_pipe: str) -> bool:
    try:
        streams = {os.readlink(f"/proc/{process.pid}/fd/{number}") for number in (1, 2)}
    except OSError:
        return True
    return any(stream.startswith(("pipe:", "/dev/pts")) for stream in streams - {relays_pipe})
