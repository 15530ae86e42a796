"""Whether two runs do the same work, so that the ratio of their speeds means something."""

import re
import shlex
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PurePosixPath

from gputui.config.run_config import Config
from gputui.config.schema import schema_of

_SCRIPT = re.compile(r"\S+\.(py|pyz|ipynb|sh|bash|jl|R|lua|js)")
_PYTHON = re.compile(r"(python|pypy)[\d.]*")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_MODULE_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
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
_WORD = re.compile(r"[A-Za-z][A-Za-z_-]*")


def why_other_work(config: Config, other: Config) -> str | None:
    """Says how `other` is different work from `config`, or gives None if it is the same.

    The settings of one preset, and the flags of one script, are what a comparison is for: they may differ.
    """
    if not _same_workload(config, other):
        return f"it is a run of another workload or model, {other.title}"
    if config.command and other.command and not _same_command(config, other):
        return f"it is a run of another command, {other.title}"
    sizes = schema_of(config.workload).size_params
    differing = [name for name in sizes if config.params.get(name) != other.params.get(name)]
    if differing and config.preset != other.preset:
        listed = ", ".join(differing)
        return f"it is a run of another workload or model, {other.title}, which differs in {listed}"
    return None


def _same_workload(one: Config, other: Config) -> bool:
    """The folders are left out, so that a workload or a model is the same in another checkout."""

    def names(config: Config) -> list[str]:
        model = config.params.get("model") if config.workload else None
        return [PurePosixPath(str(path or "")).name for path in (config.workload, model)]

    return names(one) == names(other)


def _same_command(one: Config, other: Config) -> bool:
    if one.params and _template(one) == _template(other):
        return True  # They are variants of one sweep or preset, whichever word was varied.
    left, right = list(_programs(one.command or [])), list(_programs(other.command or []))
    return len(left) == len(right) and all(map(_same_program, left, right))


def _template(config: Config) -> tuple[list[str], set[str]]:
    """The words of a command that hold none of its parameters, and the names of those."""
    values = [str(value) for value in config.params.values()]
    fixed = ["" if any(value in word for value in values) else word for word in config.command or []]
    return fixed, set(config.params)


def _programs(command: list[str]) -> Iterator[str]:
    """What a command runs: its scripts, a module, inline code or a program. Launchers are left out."""
    names = [PurePosixPath(word).name for word in command]
    for index, (flag, value) in enumerate(pairwise(command)):
        earlier = names[:index]
        if re.fullmatch(r"-[a-z]*c", flag) and any(name in _SHELLS for name in earlier[-2:]):
            yield from _shell_programs(value)
            return
        if _SCRIPT.fullmatch(flag):
            break  # From here on, -c and -m are the script's own flags.
        runs_python = any(_PYTHON.fullmatch(name) or name in _MODULE_LAUNCHERS for name in earlier)
        if flag == "-c" and runs_python:
            yield _without_numbers(value)
            return
        if flag in ("-m", "--module") and runs_python and not _is_launcher(value):
            yield value.replace(".", "/") + ".py"
            return
    scripts = [word for word in command if _SCRIPT.fullmatch(word) and not word.startswith("-")]
    yield from scripts or _executable(command)


def _is_launcher(module: str) -> bool:
    return module.startswith(("torch.distributed", "cProfile", "pdb", *_MODULE_LAUNCHERS))


def _shell_programs(line: str) -> list[str]:
    """The scripts and modules that a shell's line runs. If it has none, the line itself."""
    found: list[str] = []
    try:
        for part in re.split(r"&&|\|\|?|;|\n", line):
            found += [program for program in _programs(shlex.split(part)) if _SCRIPT.fullmatch(program)]
    except ValueError:  # A separator stood inside quotes.
        found = []
    return found or [_without_numbers(line)]


def _executable(command: list[str]) -> list[str]:
    """The program after any wrappers and their options, and its subcommand if it has one: `make train`."""
    for word, following in pairwise([*command, ""]):
        if not (PurePosixPath(word).name in _WRAPPERS or "=" in word or re.match(r"[-\d]", word)):
            return [word, following] if _WORD.fullmatch(following) else [word]
    return command


def _without_numbers(code: str) -> str:
    """Inline code with its numbers blanked, since they are its only settings, and with no path in it."""
    return "code:" + _NUMBER.sub("0", code).replace("/", "|")


def _same_program(one: str, other: str) -> bool:
    """Two paths name the same file if one ends with the other. Absolute ones may be in two checkouts."""
    left, right = PurePosixPath(one), PurePosixPath(other)
    if left.is_absolute() and right.is_absolute():
        return left.name == right.name
    ends = [[part for part in reversed(path.parts) if part != ".."] for path in (left, right)]
    return all(mine == theirs for mine, theirs in zip(*ends, strict=False))
