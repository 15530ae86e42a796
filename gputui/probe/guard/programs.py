"""Programs that only change files, such as `cp` and `rm`. The overlay cannot reach them, so they are skipped.

`mkdir` is done in the overlay, since the script goes on to write there.
"""

from __future__ import annotations

import functools
import os
import shlex
import subprocess
from typing import Any

_SKIPPED = ("cp", "mv", "rm", "rmdir", "mkdir", "ln", "touch", "rsync")
_SEPARATORS = (";", "&&", "||", "|", "&")


def skip_those_that_change_files() -> None:
    system, start = os.system, subprocess.Popen.__init__

    @functools.wraps(system)
    def run_in_a_shell(command: Any) -> int:
        return 0 if _is_skipped(command) else system(command)

    @functools.wraps(start)
    def __init__(self: Any, args: Any, *arguments: Any, **options: Any) -> None:
        if _is_skipped(args, options.get("cwd")):
            args = "true" if options.get("shell") else ["true"]
        start(self, args, *arguments, **options)

    os.system = run_in_a_shell
    subprocess.Popen.__init__ = __init__  # type: ignore[method-assign]


def _is_skipped(command: Any, cwd: Any = None) -> bool:
    """A shell's line is skipped whole if one of its commands is."""
    commands = [words for words in _commands_in(command) if words and os.path.basename(words[0]) in _SKIPPED]
    for program, *arguments in commands:
        for folder in arguments if program.endswith("mkdir") else ():
            if not folder.startswith("-"):
                os.makedirs(os.path.join(cwd or "", os.path.expanduser(folder)), exist_ok=True)
    return bool(commands)


def _commands_in(command: Any) -> list[list[str]]:
    if isinstance(command, (list, tuple)) and len(command) != 1:
        return [[os.fsdecode(word) for word in command]]
    line = command[0] if isinstance(command, (list, tuple)) else command
    if not isinstance(line, (str, bytes)):
        return []
    lexer = shlex.shlex(os.fsdecode(line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word in _SEPARATORS:
                commands.append([])
            else:
                commands[-1].append(word)
    except ValueError:  # A quote is left open, which the shell will report.
        return []
    return commands
