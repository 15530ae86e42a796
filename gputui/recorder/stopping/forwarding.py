"""Passing a headless viewer's signals on to its command, as they would have reached it bare."""

import math
import signal
import time

from gputui import events
from gputui.recorder import processes
from gputui.recorder.recorder import Recorder
from gputui.recorder.stopping.requests import ENDING_SIGNALS
from gputui.units import signal_name

_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP, signal.SIGCONT)
"""A terminal sends these to a whole process group. Any other goes to the one process."""
_STILL_TRAINING_S = 10
"""A job that still ends steps so long after a signal is not on its way out."""


class SignalForwarder:
    def __init__(self, recorder: Recorder, pid: int) -> None:
        self.all_were_told = False
        """Whether a signal to end has reached the processes behind a wrapper too."""
        self._recorder = recorder
        self._pid = pid
        self._told_at = math.inf

    @property
    def interrupted(self) -> bool:
        """Whether the command has been sent a signal that asks it to end."""
        return self._told_at < math.inf

    @property
    def is_exiting(self) -> bool:
        """Whether it may be saving. Another signal could cut that short."""
        return self.interrupted and self._recorder.stepped_at < self._told_at + _STILL_TRAINING_S

    def pass_on(self) -> None:
        recorder = self._recorder
        for number, had_it_already in recorder.signals.take():
            if not had_it_already:
                self._send(number)
            if number in (signal.SIGTSTP, signal.SIGCONT):
                recorder.suspended = number == signal.SIGTSTP
            if number in ENDING_SIGNALS:
                self._told_at = recorder.now()
                self.all_were_told = had_it_already or number in _FROM_THE_TERMINAL
                if not recorder.stop.asked:
                    record = events.Stopping(t=time.time(), node=recorder.node, signal=signal_name(number))
                    recorder.journal.add(record)

    def note_last_signals(self) -> None:
        """A scheduler's signal can end the command before the viewer's word of it has been taken in."""
        while self._recorder.signals.is_pending:
            self._recorder.tick()
            self.pass_on()

    def _send(self, number: int) -> None:
        if number not in _FROM_THE_TERMINAL:
            processes.send(
                [process for process in processes.descendants() if process.pid == self._pid], number
            )
            return
        group = [process for process in processes.descendants() if processes.group_of(process) == self._pid]
        # A script that saves on the signal may need its DataLoader until then.
        if number in ENDING_SIGNALS:
            group = [process for process in group if not processes.is_data_worker(process)]
        processes.send(group, number)
