"""Finding preset files and reading them, with what they extend."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gputui.config import paths
from gputui.config.values import Located
from gputui.errors import UsageError, suggest

SUFFIXES = (".yaml", ".yml")
_FIRST = ("tiny-gpt", "qwen-smoke", "smollm-smoke", "gpu-check")
_TOP_KEYS = (
    "description",
    "extends",
    "workload",
    "command",
    "pattern",
    "steps",
    "nproc",
    "params",
    "checks",
    "on_cpu",
)
_CPU_KEYS = ("steps", "params", "checks", "ram_gb")

Settings = dict[str, Located]
"""A preset's values by dotted key: steps, params.lr, checks.max_loss_ratio."""


@dataclass(frozen=True)
class Preset:
    """A preset as written. `resolve` validates its values."""

    name: str
    path: Path
    description: str = ""
    workload: Located | None = None
    command: list[str] | None = None
    pattern: str | None = None
    settings: Settings = field(default_factory=dict)
    on_cpu: Settings = field(default_factory=dict)


def available() -> dict[str, Path]:
    """Every preset that can be named. The user's own hide built-in ones of the same name."""
    built_in = _in_folder(paths.built_in_presets())
    return {name: built_in[name] for name in _FIRST} | built_in | _in_folder(paths.user_presets())


def load(name_or_path: str) -> Preset:
    return _read(_find(name_or_path, Path(), available()), ())


def of_command(command: Iterable[str], pattern: str | None = None, keys: Iterable[str] = ()) -> Preset:
    """A preset for a command given on the command line, in which each of `keys` stands as `{KEY}`."""
    settings = {f"params.{key}": Located("{" + key + "}", key) for key in keys}
    return Preset("", Path("the command"), command=list(command), pattern=pattern, settings=settings)


def _command(node: Located) -> list[str]:
    try:
        words = (
            [word.text("command") for word in node.value]
            if isinstance(node.value, list)
            else shlex.split(node.text("command"))
        )
    except ValueError as error:
        raise node.error(f"command cannot be split into words: {error}.") from None
    if not words:
        raise node.error("command is empty.")
    return words


def _in_folder(folder: Path) -> dict[str, Path]:
    try:
        files = sorted(folder.iterdir())
    except OSError:
        return {}
    return {
        file.stem: file for file in files if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")
    }


def _find(name: str, base: Path, known: dict[str, Path]) -> Path:
    if name in known:
        return known[name]
    path = base / Path(os.path.expanduser(name))
    if path.is_file():
        return path
    if path.suffix.lower() in SUFFIXES or "/" in name:
        raise UsageError(f"There is no preset file at {path}.")
    raise UsageError(f"There is no preset named '{name}'. {suggest(name, known)}")


def _read(path: Path, children: tuple[Path, ...]) -> Preset:
    from gputui.config import yamlfile  # Late, as naming presets or watching a command needs no YAML.

    top = _known_keys(yamlfile.read(path), "a preset", _TOP_KEYS)
    parent = _parent(top["extends"], path, children) if "extends" in top else Preset("", path)
    settings = _settings(top)
    on_cpu = _settings(_known_keys(top["on_cpu"], "on_cpu", _CPU_KEYS)) if "on_cpu" in top else {}
    # What a preset sets beats the CPU settings that it inherits, as a --set would.
    inherited = {key: node for key, node in parent.on_cpu.items() if key not in settings}
    description = top["description"].text("description") if "description" in top else parent.description
    workload = _workload(top["workload"], path) if "workload" in top else parent.workload
    command = _command(top["command"]) if "command" in top else parent.command
    if workload and command:
        raise (top.get("command") or workload).error("a preset has a workload or a command, not both.")
    return Preset(
        name=path.stem,
        path=path,
        description=" ".join(description.split()),
        workload=workload,
        command=command,
        pattern=top["pattern"].text("pattern") if "pattern" in top else parent.pattern,
        settings=parent.settings | settings,
        on_cpu=inherited | on_cpu,
    )


def _workload(node: Located, preset: Path) -> Located:
    """The workload, with the file of a `file.py:function` resolved against the preset's folder."""
    file, colon, function = node.text("workload").rpartition(":")
    return (
        Located(f"{(preset.parent / Path(os.path.expanduser(file))).resolve()}:{function}", node.where)
        if colon
        else node
    )


def _parent(extends: Located, path: Path, children: tuple[Path, ...]) -> Preset:
    # A preset may extend the built-in one that it hides.
    others = {name: file for name, file in available().items() if file.resolve() != path.resolve()}
    name = extends.text("extends")
    try:
        found = _find(name, path.parent, _in_folder(paths.built_in_presets()) | others)
    except UsageError as error:
        raise extends.error(str(error)) from None
    chain = (*children, path.resolve())
    if found.resolve() in chain:
        raise extends.error(f"'{name}' extends this preset in turn.")
    return _read(found, chain)


def _known_keys(node: Located, what: str, keys: tuple[str, ...]) -> dict[str, Located]:
    items = node.mapping(what)
    for key, item in items.items():
        if key not in keys:
            raise item.error(f"{what} has no key '{key}'. {suggest(key, keys)}")
    return items


def _settings(items: dict[str, Located]) -> Settings:
    settings: Settings = {key: items[key] for key in ("steps", "nproc", "ram_gb") if key in items}
    for section in ("params", "checks"):
        if section in items:
            settings |= {f"{section}.{key}": node for key, node in items[section].mapping(section).items()}
    return settings
