"""Running the user's --notify command, and saying what went wrong with it."""

import os
import re
import signal
import subprocess
import tempfile
from contextlib import suppress
from typing import Literal, NamedTuple

from gputui.config.secrets import MASK, masked, program_only
from gputui.plaintext import plain
from gputui.protocol import variables
from gputui.units import signal_name

TIME_LIMIT_S = 300
_QUOTED_BYTES = 4000
_QUOTED_CHARACTERS = 200
_LONG_WORD = re.compile(r"[\w+=%.~-]{8,}")


class News(NamedTuple):
    event: Literal["end", "stall", "sweep"]
    message: str
    """One line for a person."""
    document: bytes
    """JSON, for the command's stdin."""


def deliver(command: str, news: News) -> str | None:
    """Runs the command in a shell. Returns None, or a sentence on its failure that holds no secret."""
    try:
        problem = _run(command, news)
    except (OSError, ValueError) as error:
        problem = f"could not start: {getattr(error, 'strerror', None) or error}."
    when = {"end": "the run ended", "stall": "the run stalled", "sweep": "the sweep ended"}[news.event]
    return problem and f"When {when}, the --notify command ({program_only(command)}) {problem}"


def _run(command: str, news: News) -> str | None:
    told = {variables.EVENT: news.event, variables.MESSAGE: " ".join(plain(news.message).split())[:2000]}
    # Files, not pipes: the command need not read, and what it leaves running may go on writing.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
        given.write(news.document + b"\n")
        given.seek(0)
        process = subprocess.Popen(
            command,
            shell=True,
            stdin=given,
            stdout=said,
            stderr=said,
            env=os.environ | told,
            start_new_session=True,
        )
        try:
            code = process.wait(TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"had not finished after {TIME_LIMIT_S} s, and was killed."
        if code == 0:
            return None
        said.seek(max(said.seek(0, os.SEEK_END) - _QUOTED_BYTES, 0))
        last_line = plain(said.read().decode(errors="replace")).strip().rpartition("\n")[2]
    how = f"exited with {code}" if code > 0 else f"was ended by {signal_name(-code)}"
    return f"{how}: {_without_secrets(last_line, command)[:_QUOTED_CHARACTERS]}" if last_line else f"{how}."


def _without_secrets(said: str, command: str) -> str:
    """Masks each address and each long word of the command's arguments, which an error may repeat."""
    said = re.sub(r"(\w+://)\S+", rf"\1{MASK}", masked(said))
    arguments = command.strip().removeprefix(program_only(command).removesuffix(MASK).strip())
    for word in sorted(_LONG_WORD.findall(arguments), key=len, reverse=True):
        said = said.replace(word, MASK)
    return said
