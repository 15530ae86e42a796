"""A command line as settings, so that a comparison can show only those that differ."""

import re
import shlex
from collections.abc import Sequence

from gputui.analysis.programs import is_script, shell_line_of
from gputui.analysis.settings import differing

GIVEN = "given"
"""The value of a flag that takes none."""
_FLAG = re.compile(r"--?[A-Za-z_][^\s=]*")
_ASSIGNMENT = re.compile(r"([-+~]*[A-Za-z_][\w./@:-]*)=(.*)", re.DOTALL)


def differing_flags(commands: Sequence[list[str]]) -> dict[str, list[str | None]]:
    return differing([flags_of(command) for command in commands])


def flags_of(command: list[str]) -> dict[str, str]:
    """Reads `--lr 1`, `--lr=1`, `lr=1` and `--amp`. The program and bare arguments get names too."""
    found: dict[str, list[str]] = {}
    flag, arguments, has_script = None, 0, False
    for index, word in enumerate(_words(command)):
        if assignment := _ASSIGNMENT.fullmatch(word):
            found.setdefault(assignment[1], []).append(word.partition("=")[2] or "''")
            flag = None
        elif _FLAG.fullmatch(word):
            flag = word
            found.setdefault(flag, [])
        elif is_script(word) and not has_script and flag != "-m":
            found["script"], has_script, flag = [word], True, None
        elif flag:
            found[flag].append(word or "''")
            # The module is the script, and a .py after it is its config.
            has_script, flag = (True, None) if flag == "-m" and not has_script else (has_script, flag)
        elif index == 0 or not has_script:
            found.setdefault("program", []).append(word)
        else:
            arguments += 1
            found[f"argument {arguments}"] = [word or "''"]
    return {name: " ".join(values) or GIVEN for name, values in found.items()}


def _words(command: list[str]) -> list[str]:
    """The words of a shell's line, in place of the shell that is given it."""
    try:
        return shlex.split(shell_line_of(command) or "") or command
    except ValueError:
        return command
