"""What a traceback says of trouble, and whether its form and the lines around it show it was caught."""

import re
from dataclasses import dataclass, field

from gputui.logs.signs import Sign, rank_in, sign_in
from gputui.logs.totals import ENDED_ON_PURPOSE
from gputui.logs.tracebacks import HEADER, Traceback
from gputui.protocol import deaths
from gputui.protocol.deaths import Depth
from gputui.protocol.failures import NOT_ERRORS

_GOES_ON = re.compile(
    r"\b(retrying|will retry|falling back|fall(s)? back|skipping|ignoring|continuing|non-?fatal|WARNING)\b",
    re.IGNORECASE,
)
_GIVES_UP = re.compile(
    r"(training|job|run) (has )?(failed|crashed)|\b(fatal|aborting|exiting|giving up|unhandled|uncaught)\b",
    re.IGNORECASE,
)
_DONE = re.compile(r"\b(done|finished|completed?|succeeded|successfully|saved)\b", re.IGNORECASE)
_NEVER_CAUGHT = ("_run_module_as_main", "_bootstrap")


@dataclass
class Raised(Sign):
    traceback: Traceback = field(kw_only=True)
    is_uncaught: bool = field(kw_only=True)
    """Whether its form, or the line that announces it, shows that it ended its process."""


def signs_of(traceback: Traceback, lines: list[str]) -> list[Sign]:
    error, first_line = traceback.error, lines[traceback.start]
    if traceback.is_harmless or not (error or traceback.has_header):
        return []
    if error is None:
        return [Sign(traceback.start, f"{HEADER}, which is cut off", Depth.MESSENGER, is_fatal=False)]
    if error.partition(":")[0].rpartition(".")[2] in NOT_ERRORS and not traceback.starts_at_the_top:
        return []
    # torch.distributed puts the rank before an exception that nothing has caught.
    is_uncaught = (
        first_line.startswith("[rank")
        or traceback.first_function in _NEVER_CAUGHT
        or bool(_GIVES_UP.search(traceback.announcement) and not _GOES_ON.search(traceback.announcement))
    )
    is_handled = not is_uncaught and _is_handled(traceback, lines)
    if is_handled and any(map(_DONE.search, lines[traceback.end + 1 : traceback.end + 50])):
        return []
    death = _row_for(error, traceback.more)
    if deaths.is_vague(death) and deaths.is_a_lost_batch(" ".join(traceback.lines)):
        death = deaths.LOST_WORKER
    depth = deaths.depth_of(death)
    raised = Raised(
        traceback.end,
        error,
        depth,
        death.kind if death else "exception",
        death,
        rank_in(first_line),
        is_fatal=not is_handled and (not traceback.is_a_threads or depth <= Depth.ROOT),
        traceback=traceback,
        is_uncaught=is_uncaught,
    )
    names_a_signal = sign_in(traceback.end, error) if depth is Depth.MESSENGER else None
    return [raised, *([names_a_signal] if names_a_signal and names_a_signal.is_an_exit else [])]


def _is_handled(traceback: Traceback, lines: list[str]) -> bool:
    """Whether the script says that it goes on.

    Any warning may happen to stand next to a fatal traceback. So one that reaches the top of its program
    needs plainer words after it, or an earlier line that says the training is over.
    """
    next_line = next((line for line in traceback.more if line.strip()), "")
    after, before = _GOES_ON.search(next_line), _GOES_ON.search(traceback.announcement)
    if after and after[1].lower() != "warning" and "warning: " not in next_line.lower():
        return True
    if before is None:
        return False
    earlier = lines[max(traceback.start - 20, 0) : traceback.start]
    return not traceback.starts_at_the_top or any(map(ENDED_ON_PURPOSE.search, earlier))


def _row_for(error: str, next_lines: list[str]) -> deaths.Death | None:
    """A box wraps a message, and some, such as NCCL's, name their cause on a later line."""
    death = deaths.in_an_error(error)
    if death and death.depth is not Depth.SYMPTOM:
        return death
    further = deaths.in_an_error(" ".join([error, *next_lines]))
    return further if further and further.in_an_error else death
