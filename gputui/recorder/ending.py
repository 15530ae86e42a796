"""Ending a job's processes, so that a script can save first and nothing keeps the GPU afterwards.

A command ends in three stages. Its programs are asked to leave, and have until the stop's deadline. Then all
that is left gets SIGTERM. Then it is killed.
"""

import signal
import time
from collections.abc import Callable

from psutil import Process

from gputui import events
from gputui.protocol.notices import Topic
from gputui.protocol.scratch import open_accounts
from gputui.recorder import processes
from gputui.recorder.forwarding import Forwarder
from gputui.recorder.processes import Workload, alive, catches, ignores, send
from gputui.recorder.recorder import Recorder
from gputui.runs.folder import DEFAULT_GRACE_S

_LEFTOVERS_GRACE_S = 5.0
"""For a preset's worker, and for helpers that have no handler for SIGTERM. Neither has anything to save."""
_SETTLING_S = 1.0
"""Launchers and helpers get so long to notice by themselves that the program has ended."""
_KILL_PATIENCE_S = 30.0
_TORCHS_HELPERS = ("torch_shm_manager", "pt_data_worker")


def _outermost(found: list[Process]) -> list[Process]:
    return [process for process in found if not set(processes.ancestors(process)) & set(found)]


class Ending:
    def __init__(self, recorder: Recorder, workload: Workload, forwarder: Forwarder) -> None:
        self.killed = False
        """Whether the job had to be killed before it had left."""
        self._recorder, self._workload, self._forwarder = recorder, workload, forwarder
        self._spares: Callable[[Process], bool] = lambda process: False

    def end_preset(self) -> None:
        stop, now = self._recorder.stop, self._recorder.now
        was_running, patience_ends = self._workload.exit_code is None, now() + _LEFTOVERS_GRACE_S
        if now() < stop.kill_at:
            self._terminate_the_rest(lambda: now() > patience_ends)
        self.killed = was_running and self._workload.exit_code is None
        self._kill_the_rest()

    def end_command(self) -> None:
        code, stop = self._workload.exit_code, self._recorder.stop
        if code is not None and code >= 0 and not stop.asked:
            self._spares = self._outliving(well=code == 0)
        if code is not None and not (stop.asked or self._forwarder.interrupted):
            stop.give_up(DEFAULT_GRACE_S)
        programs = self._programs()
        if self._recorder.now() < stop.kill_at:
            self._ask_to_leave(programs)
            self._wait(lambda: not alive(programs))
        self.killed = bool(alive(programs))
        if not self.killed:
            self._settle()
            patience_ends = self._recorder.now() + _LEFTOVERS_GRACE_S
            self._terminate_the_rest(lambda: self._recorder.now() > patience_ends and not self._any_handles())
        self._kill_the_rest()
        self._report_survivors()

    # Who

    def _doomed(self) -> list[Process]:
        return [process for process in alive(processes.descendants()) if not self._spares(process)]

    def _trainers(self, among: list[Process]) -> list[Process]:
        pids = {account.process for account in open_accounts(str(self._recorder.pipe.path.parent))}
        return [process for process in among if process.pid in pids]

    def _outliving(self, *, well: bool) -> Callable[[Process], bool]:
        """Which processes go on after a command has exited: all if it ended well, as they would bare."""
        trainers = self._trainers(processes.descendants())

        def outlives(process: Process) -> bool:
            if processes.is_data_worker(process) and not processes.ancestors(process):
                return False
            return well or (processes.is_detached(process) and process not in trainers)

        return outlives

    def _programs(self) -> list[Process]:
        """The processes that may have something to save, as opposed to their wrappers and their helpers."""
        everything, code = self._doomed(), self._workload.exit_code
        if trainers := self._trainers(everything):
            return trainers
        if code is not None and code >= 0:
            return []
        candidates = [one for one in everything if not processes.is_data_worker(one)]
        if code is not None:  # A wrapper was killed. What ignores both signals is only waiting for its pipe.
            both = (signal.SIGTERM, signal.SIGINT)
            candidates = [one for one in candidates if not all(ignores(one, number) for number in both)]
        pythons = list(filter(processes.is_python, candidates))
        # A shell's `tee` must go on until the program has said its last word.
        others = [
            one for one in candidates if not processes.is_shell(one) and processes.name_of(one) != "tee"
        ]
        shells = [one for one in candidates if processes.is_shell(one) and catches(one, signal.SIGTERM)]
        ranks = [one for one in pythons if processes.torchrun_of(one)]
        return _outermost(ranks or pythons) or [*_outermost(others), *shells] or candidates

    def _any_handles(self) -> bool:
        """Whether a process that is left has a handler for SIGTERM, and so may be at work on it."""
        return any(
            catches(one, signal.SIGTERM) and not processes.is_data_worker(one) for one in self._doomed()
        )

    # How

    def _ask_to_leave(self, programs: list[Process]) -> None:
        """Sends each program the signal that it can answer: SIGTERM if it has a handler, and else SIGINT."""
        forwarder = self._forwarder
        if forwarder.is_leaving and (forwarder.all_were_told or self._workload.exit_code is None):
            send(self._doomed(), signal.SIGCONT)
            return
        # A shell would take a program that saves and exits with 0 as done, and go on to its next line.
        shells = {
            one for program in programs for one in processes.ancestors(program) if processes.is_shell(one)
        }
        shells -= set(programs)
        send(shells, signal.SIGSTOP)
        send(set(self._doomed()) - shells, signal.SIGCONT)
        interrupted = set()
        for program in programs:
            if catches(program, signal.SIGINT) and not catches(program, signal.SIGTERM):
                # torchrun passes it on. Otherwise it would end all ranks once the first had raised.
                interrupted.add(processes.torchrun_of(program) or program)
            else:
                send([program], signal.SIGTERM)
        send(interrupted, signal.SIGINT)

    def _settle(self) -> None:
        def is_settled() -> bool:
            return all(map(processes.is_shell, alive(processes.descendants())))

        settled_at = self._recorder.now() + _SETTLING_S
        self._wait(lambda: is_settled() or self._recorder.now() > settled_at)

    def _terminate_the_rest(self, is_out_of_patience: Callable[[], bool]) -> None:
        """Ranks have sessions of their own, so signalling a process group would miss them."""
        asked: set[Process] = set()

        def is_over() -> bool:
            left = self._doomed()
            # What a handler starts in order to save is left to finish.
            new = [one for one in left if one not in asked and not asked & set(processes.ancestors(one))]
            send(new, signal.SIGTERM, signal.SIGCONT)
            asked.update(new)
            return not left or is_out_of_patience()

        if self._recorder.now() < self._recorder.stop.kill_at:
            self._wait(is_over)

    def _kill_the_rest(self) -> None:
        deadline = time.monotonic() + _KILL_PATIENCE_S
        while self._workload.reap() and time.monotonic() < deadline:
            # Even a dead process holds its VRAM until it can be collected.
            left = [process for process in processes.descendants() if not self._spares(process)]
            if not left:
                return
            # All are halted first, so that none sees another die and starts to save.
            send(left, signal.SIGSTOP, signal.SIGKILL)
            self._recorder.tick()

    def _wait(self, is_over: Callable[[], bool]) -> None:
        recorder = self._recorder
        while self._workload.reap() and not is_over() and recorder.now() < recorder.stop.kill_at:
            recorder.tick()
            self._forwarder.pass_on()

    def _report_survivors(self) -> None:
        left = [
            one for one in alive(processes.descendants()) if processes.name_of(one) not in _TORCHS_HELPERS
        ]
        if first := [f"{processes.name_of(one)} ({one.pid})" for one in _outermost(left)]:
            words = f"The command left processes running, and they go on: {', '.join(first[:5])}."
            self._recorder.journal.add(events.Notice(t=time.time(), topic=Topic.LEFT_RUNNING, text=words))
