"""What a headless run does with the signals that it gets."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from gputui.recorder.launch import Lifeline

_FOR_ANY_RUN = (signal.SIGINT, signal.SIGTERM)
_FOR_A_COMMAND = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)


@contextmanager
def passed_on(lifeline: Lifeline, *, is_command: bool) -> Iterator[None]:
    """A command gets them as it would bare, and any other run is stopped. A second Ctrl+C kills."""
    interrupted = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        lifeline.send(signal.SIGKILL if number == signal.SIGINT and interrupted else number)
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
