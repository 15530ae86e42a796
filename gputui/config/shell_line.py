"""Converts between a shell line, as typed in the app, and a command's list of words."""

import re
import shlex
import shutil

from gputui.errors import UsageError

_FOR_A_SHELL = re.compile(r"[|&;<>()$`*?~#{}\[\]]")
_PIPEFAIL = ("-o", "pipefail")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SINGLY_QUOTED = re.compile(r"'[^']*'")


def split_line(line: str) -> list[str]:
    """The command that does what the line would do in a shell. A plain one runs without any."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise UsageError(f"The command cannot be split into words: {str(error).lower()}.") from None
    if not words:
        raise UsageError("Type a command, such as `python train.py`.")
    if re.search(r"(?<!\\)&\s*$", line):
        raise UsageError("Leave out the &. The run goes on by itself if you detach or close the terminal.")
    if _FOR_A_SHELL.search(line if '"' in line else _SINGLY_QUOTED.sub("", line)):
        if not shutil.which("bash"):
            return ["sh", "-c", line.strip()]
        # Or the exit code would be that of tee, and hide a crash.
        return ["bash", *(_PIPEFAIL if re.search(r"\|&?\s*tee\b", line) else ()), "-c", line.strip()]
    return ["env", *words] if _ASSIGNMENT.match(words[0]) else words


def join_words(words: list[str]) -> str:
    """The line that `split_line` turns into these words, or into words that do the same."""
    if words[:-1] in (["bash", "-c"], ["bash", *_PIPEFAIL, "-c"]) and _FOR_A_SHELL.search(words[-1]):
        return words[-1]
    return shlex.join(words[1:] if words[0] == "env" and _ASSIGNMENT.match("".join(words[1:2])) else words)


def script_name(line: str) -> str | None:
    """The name of the script, which a run of a shell would not have as its own."""
    found = re.search(r"[\w.-]+\.(py|sh)\b", line)
    return found[0] if found else None
