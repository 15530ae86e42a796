"""Whether runs did the same work with the same code, so that the ratio of their speeds means something."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from gputui.analysis.compare.command_lines import programs, same_program
from gputui.analysis.verdict import Provenance, Verdict
from gputui.config.run_config import Config
from gputui.config.schema import schema_of
from gputui.units import in_words

_HASH_DIGITS = 10
_CODE_PARTS = {"commit": "the commit", "script hash": "the script", "uncommitted": "the uncommitted changes"}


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


def _same_workload(config: Config, other: Config) -> bool:
    """The folders are left out, so that a workload or a model is the same in another checkout."""

    def names(side: Config) -> list[str]:
        model = side.params.get("model") if side.workload else None
        return [PurePosixPath(str(path or "")).name for path in (side.workload, model)]

    return names(config) == names(other)


def _same_command(config: Config, other: Config) -> bool:
    if variants_of_one_command(config, other):
        return True
    left, right = programs(config.command or []), programs(other.command or [])
    return len(left) == len(right) and all(map(same_program, left, right))


def variants_of_one_command(config: Config, other: Config) -> bool:
    """Whether the commands differ only where their parameters do, as those of one sweep or preset."""
    if not config.params or config.params.keys() != other.params.keys():
        return False
    # Wherever one command has a parameter's value, the other may have its own value for it.
    may_become: dict[str, set[str]] = {}
    for key, value in config.params.items():
        may_become.setdefault(value, {value}).add(other.params[key])
    values = "|".join(map(re.escape, sorted(may_become, key=len, reverse=True)))
    pieces = re.split(f"({values})", " ".join(config.command or []))
    choices = ("|".join(map(re.escape, may_become.get(piece, {piece}))) for piece in pieces)
    return (
        re.fullmatch("".join(f"(?:{choice})" for choice in choices), " ".join(other.command or []))
        is not None
    )


def code_differences(verdicts: Sequence[Verdict]) -> dict[str, list[str | None]]:
    """Each part of the code that is not the same for all, with a short hash for each run."""
    # A built-in workload runs none of the code in the working folder.
    sources = [
        Provenance() if verdict.config.has_built_in_workload else verdict.source for verdict in verdicts
    ]
    columns = {
        "commit": [source.commit for source in sources],
        "script hash": [source.script_sha256 for source in sources],
        "uncommitted": [
            None if source.dirty is None else source.changes_sha256 or "none" for source in sources
        ],
    }
    return {
        part: [value and value[:_HASH_DIGITS] for value in column]
        for part, column in columns.items()
        if len(set(column) - {None}) > 1
    }


def describe_code_differences(verdicts: Sequence[Verdict]) -> str | None:
    """Names what differs in the runs' code, such as "the commit and the script"."""
    return in_words([_CODE_PARTS[part] for part in code_differences(verdicts)]) or None
