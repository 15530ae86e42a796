"""What the end of a log says about how its job died."""

import re
import time

from gputui import events
from gputui.runs.output import plain

TAIL_BYTES = 200_000
_RANK = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_TRACEBACK = re.compile(
    r"Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)+?(?P<error>[\w.]+(?::.*)?)$", re.MULTILINE
)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARY = re.compile(r"-packages/|/lib/python|/gputui/(probe|worker)/|^<")
_LAUNCHERS = ("ChildFailedError", "CalledProcessError", "KeyboardInterrupt")
_KILLED = re.compile(r"oom[-_]kill|CANCELLED AT|Segmentation fault|^Killed$|\d+ Killed ", re.MULTILINE)


def failure_in(text: str) -> events.Failure | None:
    text = _RANK.sub("", plain(text.replace("\r\n", "\n"))) + "\n"
    for match in reversed(list(_TRACEBACK.finditer(text))):
        error = match["error"].strip()
        if (
            error.partition(":")[0].endswith(_LAUNCHERS)
            or "Exception ignored" in text[: match.start()][-200:]
        ):
            continue
        own = [(file, line) for file, line in _FRAME.findall(match[0]) if not _LIBRARY.search(file)]
        where = f" ({own[-1][0].rpartition('/')[2]}, line {own[-1][1]})" if own else ""
        oom = re.search("out of memory|MemoryError|can't allocate memory|RESOURCE_EXHAUSTED", error)
        return events.Failure(
            t=time.time(),
            kind="oom" if oom else "exception",
            message=error[:400] + where,
            stack=match[0][-20_000:],
        )
    if killed := _KILLED.search(text):
        name = {"C": "SIGTERM", "S": "SIGSEGV"}.get(killed[0][0], "SIGKILL")
        return events.Failure(t=time.time(), kind="signal", message=name)
    return None


def after_the_last_loss(text: str) -> str:
    """A job that went on training has survived whatever came before."""
    last = None
    for last in re.finditer(r"^(?![ \t]*File |    \S).*loss\W{1,4}(\d*\.\d|nan).*$", text, re.I | re.M):  # noqa: B007
        pass
    return text[last.end() :] if last else text
