"""What the end of a log says about how its job died."""

import re
import time

from gputui import events
from gputui.plaintext import plain
from gputui.protocol import frames
from gputui.protocol.failures import (
    LAUNCHER_ERRORS,
    MAX_MESSAGE_CHARS,
    MAX_STACK_CHARS,
    says_out_of_memory,
    with_place,
)

TAIL_BYTES = 200_000
_RANK = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_TRACEBACK = re.compile(
    r"Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)+?(?P<error>[\w.]+(?::.*)?)$", re.MULTILINE
)
_NOT_CAUSES = (*LAUNCHER_ERRORS, "KeyboardInterrupt")
_KILLED = re.compile(
    r"(?P<SIGTERM>CANCELLED AT)|(?P<SIGSEGV>Segmentation fault)"
    r"|(?P<SIGKILL>oom[-_]kill|^Killed$|\d+ Killed )",
    re.MULTILINE,
)
"""Each group is named for the signal that the words stand for."""
_LOSS_LINE = re.compile(r"^(?![ \t]*File |    \S).*loss\W{1,4}(\d*\.\d|nan).*$", re.IGNORECASE | re.MULTILINE)


def failure_in(text: str) -> events.Failure | None:
    """The last traceback that can be a cause or, failing that, a message that a signal ended the job."""
    text = _RANK.sub("", plain(text.replace("\r\n", "\n"))) + "\n"
    for match in reversed(list(_TRACEBACK.finditer(text))):
        error = match["error"].strip()
        was_ignored = "Exception ignored" in text[: match.start()][-200:]
        if was_ignored or error.partition(":")[0].endswith(_NOT_CAUSES):
            continue
        return events.Failure(
            t=time.time(),
            kind="oom" if says_out_of_memory(error) else "exception",
            message=with_place(error[:MAX_MESSAGE_CHARS], frames.innermost_users(frames.in_text(match[0]))),
            stack=match[0][-MAX_STACK_CHARS:],
        )
    if killed := _KILLED.search(text):
        return events.Failure(t=time.time(), kind="signal", message=str(killed.lastgroup))
    return None


def after_the_last_loss(text: str) -> str:
    """The text after the last line with a loss. A job that went on training has survived what came before."""
    end = max((match.end() for match in _LOSS_LINE.finditer(text)), default=0)
    return text[end:]
