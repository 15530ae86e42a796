"""Parses a user's command line: which script it runs, apart from its launcher, and with which flags."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePosixPath

from gputui.analysis.compare.settings import differing

SCRIPT_SUFFIXES = (".py", ".pyz", ".ipynb", ".sh", ".bash", ".jl", ".R", ".lua", ".js")
_SCRIPT = re.compile(rf"[^\s=-][^\s=]*({'|'.join(map(re.escape, SCRIPT_SUFFIXES))})")
_PYTHON = re.compile(r"(python|pypy)[\d.]*")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_MODULE_RUNNERS = ("torchrun", "accelerate", "deepspeed", "uv")
"""Besides Python, these take -m for a module."""
_LAUNCHER_MODULES = (
    *("torch.distributed", "torch.utils.bottleneck", "accelerate", "deepspeed"),
    *("cProfile", "pdb", "scalene", "pyinstrument", "memray", "debugpy"),
)
_WRAPPERS = (
    "env",
    "nice",
    "nohup",
    "time",
    "timeout",
    "taskset",
    "numactl",
    "stdbuf",
    "srun",
    "mpirun",
    "exec",
)
_NUMBER = re.compile(r"\d+(\.\d*)?(e[-+]?\d+)?")
_FLAG_WITH_A_VALUE = re.compile(r"--[\w-]+|-[A-Za-z]")
GIVEN = "given"
"""The value of a flag that takes none."""
_FLAG = re.compile(r"--?[A-Za-z_][^\s=]*")
_ASSIGNMENT = re.compile(r"([-+~]*[A-Za-z_][\w./@:-]*)=(.*)", re.DOTALL)


def programs(command: list[str]) -> list[str]:
    """A script, a module as a path, or inline code. Failing those, the words that are not settings."""
    runs_python = False
    for index, (word, following) in enumerate(pairwise([*command, ""])):
        name = PurePosixPath(word).name
        if _SCRIPT.fullmatch(word):
            return [word]
        if name in _SHELLS and (line := _shell_line(command[index + 1 :])):
            return _shell_programs(line)
        if runs_python and re.fullmatch(r"-[A-Za-z]?c", word):
            return [_as_code(following)]
        if runs_python and re.fullmatch(r"-[A-Za-z]?m|--module", word):
            if not following.startswith(_LAUNCHER_MODULES):
                return [following.replace(".", "/") + ".py"]
        elif _PYTHON.fullmatch(name) or name in _MODULE_RUNNERS:
            runs_python = True
    return _positional_words(command)


def same_program(path: str, other: str) -> bool:
    """Whether one path ends with the other. Absolute ones need only one name, as in two checkouts."""
    left, right = PurePosixPath(path), PurePosixPath(other)
    if left.is_absolute() and right.is_absolute():
        return left.name == right.name
    ends = [[part for part in reversed(side.parts) if part != ".."] for side in (left, right)]
    return all(mine == theirs for mine, theirs in zip(*ends, strict=False))


def _shell_line(arguments: list[str]) -> str | None:
    """The line that a shell with these arguments is given with -c."""
    for flag, value in pairwise(arguments):
        if not flag.startswith("-"):
            break
        if re.fullmatch(r"-[a-z]*c", flag):
            return value
    return None


def _shell_programs(line: str) -> list[str]:
    """The scripts and modules that a shell's line runs. If it has none, the line itself."""
    try:
        parts = [shlex.split(part) for part in re.split(r"&&|\|\|?|;|\n", line)]
    except ValueError:  # A separator stood inside quotes.
        parts = []
    commands = [words for words in parts if words and words[0] not in ("source", ".")]
    scripts = [program for words in commands for program in programs(words) if _SCRIPT.fullmatch(program)]
    return scripts or [_as_code(line)]


def _positional_words(command: list[str]) -> list[str]:
    """The program and its subcommands, as in `uv run train` or `make -j4 train`."""
    words = []
    for before, word in pairwise(["", *command]):
        is_setting = word.startswith("-") or "=" in word or _NUMBER.fullmatch(word)
        if not (is_setting or _FLAG_WITH_A_VALUE.fullmatch(before) or PurePosixPath(word).name in _WRAPPERS):
            words.append(word)
    return words or command


def _as_code(code: str) -> str:
    """Inline code with its numbers blanked, since they are its only settings, and with no path in it."""
    return "code: " + _NUMBER.sub("0", code).replace("/", "|")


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
        elif _SCRIPT.fullmatch(word) and not has_script and flag != "-m":
            found["script"] = [word]
            has_script = True
            flag = None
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
    line = _shell_line(command[1:]) if PurePosixPath(command[0]).name in _SHELLS else None
    try:
        return shlex.split(line or "") or command
    except ValueError:
        return command
