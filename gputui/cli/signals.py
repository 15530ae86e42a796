"""What a headless run does with the signals that it gets."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from gputui.errors import UsageError
from gputui.recorder.launch import Lifeline
from gputui.runs.folder import RunFolder

_FOR_ANY_RUN = (signal.SIGINT, signal.SIGTERM)
_FOR_A_COMMAND = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)


@contextmanager
def passed_on(folder: RunFolder, lifeline: Lifeline) -> Iterator[None]:
    """A command gets them as it would bare, and any other run is stopped. A second Ctrl+C kills."""
    is_command = folder.meta.config.traits.has_own_exit_code
    interrupted = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            lifeline.send(signal.SIGKILL)
        elif is_command:
            lifeline.send(number)
        else:
            with suppress(UsageError):
                folder.request_stop()
        interrupted = interrupted or number == signal.SIGINT
        if number == signal.SIGTSTP:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)  # Returns when the shell lets this process go on.
            signal.signal(number, handle)
            lifeline.send(signal.SIGCONT)

    numbers = list(_FOR_ANY_RUN)
    if is_command:
        numbers += [number for number in _FOR_A_COMMAND if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
