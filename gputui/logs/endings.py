"""What the end of a log says about how its job died: the first cause, and not the last symptom."""

import re
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from gputui import events
from gputui.logs.progress import ProgressLine, last_survived, progress_in
from gputui.logs.reader import ends_of
from gputui.logs.signs import Sign, rank_in, sign_in
from gputui.logs.tracebacks import HEADER, Traceback, Tracebacks
from gputui.plaintext import plain
from gputui.protocol import deaths, frames
from gputui.protocol.deaths import Depth
from gputui.protocol.failures import MAX_MESSAGE_CHARS, MAX_STACK_CHARS, NOT_ERRORS, with_place

TAIL_BYTES = 4_000_000
"""The ranks of a large job can print megabytes after the first error."""
_LINES_WITH_A_LOSS = 400
"""The search goes back over so many. A program's buffered output may follow its error."""
_BUFFER_CHARS = 9_000
_END_OF_A_BAR = re.compile(r"(\d+(?:/\d+|it) \[\d[\d:]*[<,][^\]\n]*\])(?=\S)")
_LSF_REPORT = "The output (if any) follows:"
_SUMMARY_RANK = re.compile(r"rank +: (\d{1,5}) \(local_rank")


class LastWords(NamedTuple):
    failure: events.Failure | None = None
    unknown_error: str | None = None
    """With no failure: an error that no training followed, and that may or may not have ended the job."""
    was_interrupted: bool = False
    """Whether it was ended with Ctrl+C."""
    has_exited: bool = False
    """Whether a shell or a launcher has said that a process ended badly."""


@dataclass
class _Raised(Sign):
    traceback: Traceback | None = None
    is_uncaught: bool = False
    """Whether its form shows that nothing caught it."""


def read(text: str, pattern: str | None = None) -> LastWords:
    """`pattern` is the user's own, for the lines that have a loss."""
    compiled = re.compile(pattern) if pattern else None
    lines = _last_lines(text, compiled)
    signs, progress = _evidence(lines, compiled)
    survived = last_survived(progress)
    last_words = [sign for sign in signs if sign.position > survived]
    interrupts = [sign for sign in last_words if sign.message.startswith(("KeyboardInterrupt", "SIGINT"))]
    fatal = [sign for sign in last_words if sign.is_fatal and sign not in interrupts]
    only_symptoms = all(sign.depth >= Depth.SYMPTOM for sign in fatal)
    if interrupts and only_symptoms:
        return LastWords(was_interrupted=True)
    overtaken = _overtaken([sign for sign in signs if sign.position <= survived])
    if not fatal:
        return LastWords(unknown_error=_unknown_error(last_words, overtaken, lines))
    if only_symptoms:
        fatal = overtaken[-1:] + fatal
    return LastWords(_failure(fatal), has_exited=any(sign.is_an_exit for sign in fatal))


def _last_lines(text: str, pattern: re.Pattern[str] | None) -> list[str]:
    report, found, output = text.rpartition(_LSF_REPORT)
    if found and not text.rstrip().endswith(_LSF_REPORT):  # LSF puts its report on the job above the output.
        text = f"{output}\n{report[-4_000:]}"
    lines: list[str] = []
    with_a_loss: set[str] = set()
    for raw in reversed(re.split(r"[\r\n]+", text)):
        if len(with_a_loss) > _LINES_WITH_A_LOSS:
            break
        for line in reversed(_END_OF_A_BAR.sub("\\1\n", plain(ends_of(raw))).split("\n")):
            lines.append(line)
            if "loss" in line.lower() and "    " not in line[:40] and progress_in(0, line, pattern):
                with_a_loss.add(line)
    return lines[::-1]


def _evidence(lines: list[str], pattern: re.Pattern[str] | None) -> tuple[list[Sign], list[ProgressLine]]:
    tracebacks, signs, progress = Tracebacks(), [], []
    summary_rank = None
    for position, line in enumerate(lines):
        if tracebacks.read(position, line):
            continue
        if found := _SUMMARY_RANK.search(line):
            summary_rank = int(found[1])
        elif sign := sign_in(position, line):
            signs.append(replace(sign, rank=summary_rank) if "exitcode  " in line else sign)
        elif one := progress_in(position, line, pattern):
            progress.append(one)
            tracebacks.forget_dumps()
    for traceback in tracebacks.found:
        signs += _signs_of(traceback, lines)
    return sorted(signs, key=lambda sign: sign.position), progress


def _signs_of(traceback: Traceback, lines: list[str]) -> list[Sign]:
    error, rank = traceback.error, rank_in(lines[traceback.start])
    if traceback.is_harmless or not (error or traceback.has_header):
        return []
    if error is None:
        return [Sign(traceback.start, f"{HEADER}, which is cut off", Depth.MESSENGER, is_fatal=False)]
    if error.partition(":")[0].rpartition(".")[2] in NOT_ERRORS and not traceback.starts_at_the_top:
        return []
    death = _row_for(error, traceback.more)
    # torch.distributed puts the rank before an exception that nothing has caught.
    is_uncaught = (
        lines[traceback.start].startswith("[rank") or traceback.first_function == "_run_module_as_main"
    )
    is_fatal = not traceback.is_a_threads or deaths.depth_of(death) <= Depth.ROOT
    kind, depth = death.kind if death else "exception", deaths.depth_of(death)
    raised = _Raised(traceback.end, error, depth, kind, death, rank, is_fatal, False, traceback, is_uncaught)
    names_a_signal = sign_in(traceback.end, error) if depth is Depth.MESSENGER else None
    return [raised, *([names_a_signal] if names_a_signal and names_a_signal.is_an_exit else [])]


def _row_for(error: str, next_lines: list[str]) -> deaths.Death | None:
    """A box wraps a message, and some, such as NCCL's, name their cause on a later line."""
    death = deaths.in_an_error(error)
    if death and death.depth is not Depth.SYMPTOM:
        return death
    further = deaths.in_an_error(" ".join([error, *next_lines]))
    return further if further and further.in_an_error else death


def _overtaken(earlier: list[Sign]) -> list[Sign]:
    """The deaths that losses followed all the same, from another rank or out of a buffer, and no restart."""
    found: list[Sign] = []
    for sign in earlier:
        if sign.is_an_exit:
            found = []
        elif isinstance(sign, _Raised) and sign.traceback and sign.depth <= Depth.ORDINARY:
            if sign.is_fatal and (sign.is_uncaught or sign.traceback.starts_at_the_top):
                found.append(sign)
        elif sign.death and sign.is_fatal and deaths.proved_by(sign.message):
            found.append(sign)
    return found


def _unknown_error(last_words: list[Sign], overtaken: list[Sign], lines: list[str]) -> str | None:
    for sign in overtaken:
        is_near_the_end = sum(map(len, lines[sign.position + 1 :])) < _BUFFER_CHARS
        if isinstance(sign, _Raised) and sign.is_uncaught and is_near_the_end:
            return _shortened(sign.message)
    return _shortened(last_words[0].message) if last_words else None


def _failure(signs: list[Sign]) -> events.Failure:
    root = min(_plausible(signs), key=lambda sign: (sign.depth, sign.position))
    raised = [sign for sign in signs if isinstance(sign, _Raised) and sign.traceback]
    # A line from native code has no stack of its own. The exception that it led to has.
    own = [
        sign for sign in raised if sign is root or (root.kind != "signal" and not isinstance(root, _Raised))
    ]
    shown = next((sign for sign in own if sign.depth < Depth.MESSENGER and _is_of(root, sign)), None)
    chain = _chain_of(shown.traceback, raised) if shown and shown.traceback else []
    place = next(filter(None, (frames.innermost_users(one.frames) for one in chain)), None)
    message = with_place(_shortened(root.message), place)
    last = next((sign for sign in raised if chain and sign.traceback is chain[-1]), root)
    if last is not root and last.depth is Depth.ORDINARY and isinstance(root, _Raised):
        message += (
            f", which led to {with_place(_shortened(last.message), frames.innermost_users(chain[-1].frames))}"
        )
    rank = root.rank
    if rank is None and root.is_an_exit:  # torchrun names the rank only in its summary.
        rank = next((one.rank for one in reversed(signs) if one.message == root.message), None)
    return events.Failure(
        t=time.time(),
        rank=rank or 0,
        rank_is_printed=rank is not None,
        kind=root.kind,
        message=message,
        stack="\n\n".join("\n".join(one.lines) for one in chain)[-MAX_STACK_CHARS:] or None,
        death=root.death.name if root.death else None,
    )


def _is_of(root: Sign, raised: Sign) -> bool:
    """Whether an exception is the root, or followed from it in the same process."""
    is_a_peers = raised.death is deaths.BY_NAME["lost_peer"] or root.rank not in (None, raised.rank)
    return raised is root or not is_a_peers


def _plausible(signs: list[Sign]) -> list[Sign]:
    """Leaves out the signs that others explain, although they came first."""
    unknown = [sign for sign in signs if isinstance(sign, _Raised) and sign.death is None]
    explained: list[Sign] = []
    if any(sign.death and sign.kind == "signal" for sign in signs):  # A scheduler says why it sent a signal.
        explained += [sign for sign in signs if sign.is_an_exit]
    summary = [sign for sign in signs if sign.is_an_exit and sign.rank is not None]
    if summary and summary[-1].depth is Depth.ORDINARY:  # torchrun ends with the rank that failed first.
        explained += [sign for sign in unknown if sign.rank not in (None, summary[-1].rank)]
    # A traceback that a library has only printed is no cause beside one that ended a program.
    ended_a_program = [sign for sign in unknown if _chain_ends_at_the_top(sign, signs)]
    if ended_a_program:
        explained += [sign for sign in unknown if sign.position < ended_a_program[0].position]
    gone = set(map(id, explained))
    return [sign for sign in signs if id(sign) not in gone] or signs


def _chain_ends_at_the_top(sign: _Raised, signs: list[Sign]) -> bool:
    raised = [one for one in signs if isinstance(one, _Raised)]
    return sign.traceback is not None and _chain_of(sign.traceback, raised)[-1].starts_at_the_top


def _chain_of(first: Traceback, raised: list[_Raised]) -> list[Traceback]:
    """A traceback, and those of the exceptions that it led to."""
    chain = [first]
    for sign in raised:
        if sign.traceback and sign.traceback.follows is chain[-1]:
            chain.append(sign.traceback)
    return chain


def _shortened(message: str) -> str:
    """Without the general hints that torch adds to an error."""
    message = re.split(r" If reserved | See documentation| This is typically| GLHF", message)[0]
    return message if len(message) <= MAX_MESSAGE_CHARS else f"{message[: MAX_MESSAGE_CHARS - 1]}…"
