"""Shuts a job's processes down, so that a script can save first and nothing keeps the GPU afterwards.

A command ends in three stages. Its programs are asked to leave, and have until the stop's deadline. Then all
that is left gets SIGTERM. Then it is killed.
"""

import signal
import time
from collections.abc import Callable

from psutil import Process

from gputui import events
from gputui.protocol import requests
from gputui.protocol.notices import Topic
from gputui.recorder import processes
from gputui.recorder.processes import Workload, alive, catches, ignores, send
from gputui.recorder.recorder import Recorder
from gputui.recorder.stopping import targets
from gputui.recorder.stopping.forwarding import SignalForwarder
from gputui.runs.folder import DEFAULT_GRACE_S

_LEFTOVERS_GRACE_S = 5.0
"""For a preset's worker, and for helpers that have no handler for SIGTERM. Neither has anything to save."""
_SETTLING_S = 1.0
"""Launchers and helpers get so long to notice by themselves that the program has ended."""
_KILL_TIMEOUT_S = 30.0
_SHARED_MEMORY_DAEMON = "torch_shm_manag"
"""The start of the name of a daemon of torch's, which cleans up shared memory after its last user."""


class Shutdown:
    def __init__(self, recorder: Recorder, workload: Workload, forwarder: SignalForwarder) -> None:
        self.killed = False
        """Whether the job had to be killed before it had left."""
        self._recorder, self._workload, self._forwarder = recorder, workload, forwarder
        self._is_spared: Callable[[Process], bool] = lambda process: False

    def end_preset(self) -> None:
        now = self._recorder.now
        was_running, deadline = self._workload.exit_code is None, now() + _LEFTOVERS_GRACE_S
        self._terminate_the_rest(lambda: now() > deadline)
        self.killed = was_running and self._workload.exit_code is None
        self._kill_the_rest()

    def end_trial(self) -> None:
        """A guarded trial has nothing to save, and leaves nothing running."""
        self.killed = self._workload.exit_code is None
        self._kill_the_rest()

    def end_command(self) -> None:
        code, stop = self._workload.exit_code, self._recorder.stop
        if code is not None and code >= 0 and not stop.asked:
            self._is_spared = self._outliving(well=code == 0)
        if code is not None and not (stop.asked or self._forwarder.interrupted):
            stop.give_up(DEFAULT_GRACE_S)
        self.killed = not self._let_the_programs_exit()
        if not self.killed:
            self._settle()
            deadline = self._recorder.now() + _LEFTOVERS_GRACE_S
            self._terminate_the_rest(
                lambda: self._recorder.now() > deadline and not self._any_has_a_handler()
            )
        self._kill_the_rest()
        self._report_survivors()

    # Who

    def _processes_to_end(self) -> list[Process]:
        return [process for process in alive(processes.descendants()) if not self._is_spared(process)]

    def _trainers(self, among: list[Process]) -> list[Process]:
        pids = {account.process for account in self._recorder.scratch.open_accounts()}
        return [process for process in among if process.pid in pids]

    def _outliving(self, *, well: bool) -> Callable[[Process], bool]:
        """Which processes go on after a command has exited: all if it ended well, as they would bare.

        Otherwise only detached ones do. A `nohup` in front of gputui covers all that the command starts.
        """
        trainers = self._trainers(processes.descendants())

        def outlives(process: Process) -> bool:
            if all(map(processes.is_torchs_worker, [process, *processes.ancestors(process)])):
                return False
            return well or (processes.is_detached(process) and process not in trainers)

        return outlives

    def _programs(self) -> list[Process]:
        """The processes that may have something to save, as opposed to their wrappers and their helpers."""
        everything, code = self._processes_to_end(), self._workload.exit_code
        if trainers := self._trainers(everything):
            return trainers
        if code is not None and code >= 0:
            return []
        if code is not None:  # A wrapper was killed. What ignores both signals is only waiting for its pipe.
            both = (signal.SIGTERM, signal.SIGINT)
            everything = [
                process for process in everything if not all(ignores(process, number) for number in both)
            ]
        return targets.likely_programs(everything)

    def _any_has_a_handler(self) -> bool:
        """Whether a process that is left has a handler for SIGTERM, and so may be at work on it."""
        return any(
            catches(process, signal.SIGTERM) and not processes.is_data_worker(process)
            for process in self._processes_to_end()
        )

    # How

    def _let_the_programs_exit(self) -> bool:
        """Asks them, waits until the stop's deadline at most, and says whether they have left."""
        assert self._recorder.output
        plan = targets.plan_for(self._programs(), f"pipe:[{self._recorder.output.inode}]")
        forwarder = self._forwarder
        # Another signal could cut short a save that is under way.
        were_told = forwarder.is_exiting and (forwarder.all_were_told or self._workload.exit_code is None)
        if self._is_within_grace():
            halted = [] if were_told else plan.halted
            send(halted, signal.SIGSTOP)
            send(set(self._processes_to_end()) - set(halted), signal.SIGCONT)
            if not were_told:
                self._ask_to_exit(plan.signals)
            self._wait(lambda: not alive(plan.awaited))
        if self._is_within_grace():
            for driver in () if were_told else plan.drivers:
                send([driver], targets.signal_for(driver), signal.SIGCONT)
            self._wait(lambda: not alive(plan.drivers))
        return not alive([*plan.awaited, *plan.drivers])

    def _ask_to_exit(self, signals: dict[Process, signal.Signals]) -> None:
        with_a_probe = self._trainers(list(signals))
        for process, number in signals.items():
            if process in with_a_probe and targets.needs_probe_interrupt(process):
                self._recorder.pipe.ask(requests.interrupt(process.pid))
            else:
                send([process], number)

    def _is_within_grace(self) -> bool:
        return self._recorder.now() < self._recorder.stop.kill_at

    def _settle(self) -> None:
        def is_settled() -> bool:
            return all(map(processes.is_shell, alive(processes.descendants())))

        settled_at = self._recorder.now() + _SETTLING_S
        self._wait(lambda: is_settled() or self._recorder.now() > settled_at)

    def _terminate_the_rest(self, has_timed_out: Callable[[], bool]) -> None:
        """Ranks have sessions of their own, so signalling a process group would miss them."""
        asked: set[Process] = set()

        def is_over() -> bool:
            left = self._processes_to_end()
            # What a handler starts in order to save is left to finish.
            new = [
                process
                for process in left
                if process not in asked and not asked & set(processes.ancestors(process))
            ]
            send(new, signal.SIGTERM, signal.SIGCONT)
            asked.update(new)
            return not left or has_timed_out()

        if self._is_within_grace():
            self._wait(is_over)

    def _kill_the_rest(self) -> None:
        deadline = time.monotonic() + _KILL_TIMEOUT_S
        while self._workload.reap() and time.monotonic() < deadline:
            # Even a dead process holds its VRAM until it can be collected.
            left = [process for process in processes.descendants() if not self._is_spared(process)]
            if not left:
                return
            # All are halted first, so that none sees another die and starts to save.
            send(left, signal.SIGSTOP, signal.SIGKILL)
            self._recorder.tick()

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while self._workload.reap() and not is_over() and self._is_within_grace():
            self._recorder.tick()
            self._forwarder.pass_on()

    def _report_survivors(self) -> None:
        left = [
            process
            for process in alive(processes.descendants())
            # These end by themselves once their parent has.
            if not (
                _SHARED_MEMORY_DAEMON in processes.name_of(process) or processes.is_torchs_worker(process)
            )
        ]
        if first := [
            f"{processes.name_of(process)} ({process.pid})" for process in processes.outermost(left)
        ]:
            message = f"The command left processes running, and they go on: {', '.join(first[:5])}."
            self._recorder.journal.add(events.notice(Topic.LEFT_RUNNING, message))
