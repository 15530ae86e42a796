"""From a preset and the user's changes to a validated Config, for a GPU and for a CPU."""

import re
import symtable
from collections.abc import Iterable, Mapping
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from gputui.config import schema
from gputui.config.presets import Preset, Settings, of_command
from gputui.config.run_config import AttachedProcess, Checks, Config, OnCpu
from gputui.config.values import Field, Located, fields_of
from gputui.errors import UsageError, suggest
from gputui.hardware import host
from gputui.protocol.requests import ProfileKind
from gputui.protocol.speedups import AUTO, SpeedUp, in_order

DEFAULT_STEPS = 100
_STEPS = Field.of("steps", inspect.type_info(schema.Steps), DEFAULT_STEPS)
_NPROC = Field.of("nproc", inspect.type_info(schema.Nproc))
_RAM_GB = Field.of("ram_gb", inspect.type_info(schema.RamGb))
_DEVICE = re.compile(r"auto|cpu|mps|(cuda|xpu)(:(0|[1-9]\d?))?")


def resolve(
    preset: Preset, changes: Mapping[str, str] | None = None, device: str = "auto", cpu_only: bool = False
) -> Config:
    """Validates a preset and the user's `changes`, which are keyed as for --set and beat the CPU settings."""
    nodes = {key: Located(text, f"{key}={text}") for key, text in (changes or {}).items()}
    # A command may have its own {steps} or {nproc}.
    own = {key.removeprefix("params."): key for key in preset.settings if preset.command and "params." in key}
    user = {
        own.get(key) or _dotted(key): node for key, node in nodes.items() if not key.startswith("profile.")
    }
    if preset.workload and ":" in (_workload(preset) or ""):
        _check_function(preset.workload)
    on_cpu = dict(preset.on_cpu)
    ram_gb = _RAM_GB.parse(on_cpu.pop("ram_gb")) if "ram_gb" in on_cpu else None
    cpu = _variant(preset, preset.settings | on_cpu | user, f"{preset.path}, on a CPU")
    try:
        steps, params, checks = _variant(preset, preset.settings | user, f"{preset.path}, on a GPU")
    except UsageError:
        if not (cpu_only or device == "cpu"):
            raise
        (steps, params, checks), device = cpu, "cpu"
    ranks = (preset.settings | user).get("nproc")
    nproc = _ranks(ranks) if ranks else None
    return Config(
        kind=schema.schema_of(_workload(preset)).kind,
        nproc=nproc,
        preset=preset.name or None,
        command=_filled_in(preset.command, params) if preset.command else None,
        pattern=check_pattern(preset.pattern),
        description=preset.description,
        workload=_workload(preset),
        steps=steps,
        params=params,
        checks=checks,
        device=check_device(device),
        profile=_profiling({key: node for key, node in nodes.items() if key.startswith("profile.")}),
        on_cpu=None if preset.command else OnCpu(*cpu, ram_gb=ram_gb),
    )


def for_file(file: Path, pattern: str | None, changes: Mapping[str, str]) -> Config:
    """The configuration for reading a log. It takes the same settings as a command."""
    config = resolve(of_command([str(file)], pattern), changes)
    return msgspec.structs.replace(config, kind="log", command=None, file=str(file.absolute()))


def for_process(
    process: AttachedProcess,
    log: Path | None = None,
    pattern: str | None = None,
    changes: Mapping[str, str] = {},
) -> Config:
    """The configuration for watching a process that is already running. It takes a command's settings."""
    config = resolve(of_command([f"process {process.pid}"], pattern), changes)
    file = str(log.absolute()) if log else None
    return msgspec.structs.replace(config, kind="attached", command=None, file=file, process=process)


def check_pattern(pattern: str | None) -> str | None:
    try:
        groups = re.compile(pattern).groupindex if pattern is not None else {"loss": 1}
    except (re.error, RecursionError, OverflowError) as error:
        raise UsageError(f"The pattern is not a regular expression: {error}.") from None
    if not set(groups) - {"step", "epoch"}:
        raise UsageError(r"The pattern needs a named group for a metric, as in 'cost (?P<loss>\S+)'.")
    return pattern


def check_device(device: str) -> str:
    if not _DEVICE.fullmatch(device):
        raise UsageError(f"--device cannot be '{device}'. Choose from: auto, cpu, cuda, cuda:N, mps, xpu.")
    return device


def editable(preset: Preset) -> dict[str, Field]:
    """Everything that can be changed, keyed as --set takes it."""
    workload = schema.schema_of(_workload(preset))
    fields = {"steps": _STEPS}
    if preset.command:
        fields = {"steps": Field("steps", inspect.UnionType((_STEPS.kind,)), None, "steps to expect")}
    if workload is schema.OWN or preset.command:
        kind = inspect.StrType() if preset.command else inspect.AnyType()
        names = [key.removeprefix("params.") for key in preset.settings if key.startswith("params.")]
        fields |= {name: Field(name, kind, None, "") for name in names if name not in fields}
    fields |= fields_of(workload.params) | ({"nproc": _NPROC} if workload.traits.takes_ranks else {})
    checks = {f"checks.{name}": field for name, field in fields_of(workload.checks).items()}
    return fields | {
        key: field for key, field in checks.items() if not (preset.command and key == "checks.matches_cpu")
    }


def value_of(config: Config, key: str) -> object:
    """The value of one of the keys of `editable`."""
    section, _, name = _dotted(key).partition(".")
    if section == "params" or key in config.params:
        return config.params[name or key]
    return getattr(config.checks, name) if name else getattr(config, section)


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip()):
            raise UsageError(f"--set takes KEY=VALUE, such as lr=1e-4, not '{assignment}'.")
        changes[key.strip()] = text
    return changes


def _dotted(key: str) -> str:
    return key if key in ("steps", "nproc") or key.startswith(("params.", "checks.")) else f"params.{key}"


def _filled_in(command: list[str], params: dict[str, Any]) -> list[str]:
    """Puts each parameter in place of its {NAME}. Braces that name none are the command's own, and stay."""
    return [re.sub(r"\{([\w.-]+)\}", lambda found: params.get(found[1], found[0]), word) for word in command]


def _workload(preset: Preset) -> str | None:
    if preset.command:
        return None
    if preset.workload is None:
        raise UsageError(f"{preset.path}: a preset needs 'workload', 'command' or 'extends'.")
    name = preset.workload.text("workload")
    if ":" not in name and name not in schema.WORKLOADS:
        raise preset.workload.error(
            f"there is no workload '{name}'. {suggest(name, [*schema.WORKLOADS, 'FILE.py:FUNCTION'])}"
        )
    return name


def _check_function(workload: Located) -> None:
    """Raises UsageError if the file lacks the function. It is only parsed: listing presets runs no code."""
    file, _, function = workload.text("workload").rpartition(":")
    try:
        names = symtable.symtable(decode_source(Path(file).read_bytes()), file, "exec").get_identifiers()
    except OSError as error:
        raise workload.error(f"cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise workload.error(f"{file} is not valid Python: {error}.") from None
    if function not in names:
        raise workload.error(f"{file} has no '{function}'. {suggest(function, names)}")


def _profiling(settings: Settings) -> schema.Profiling:
    fields = {f"profile.{name}": field for name, field in fields_of(schema.Profiling).items()}
    fields["profile.kind"] = Field("kind", inspect.type_info(ProfileKind), None, "")
    for key, node in settings.items():
        if key not in fields:
            raise node.error(f"there is no setting '{key}'. {suggest(key, fields)}")
    return schema.Profiling(**{fields[key].name: fields[key].parse(node) for key, node in settings.items()})


def _ranks(node: Located) -> int | None:
    nproc: int | None = _NPROC.parse(node)
    if nproc and nproc > (most := host.most_ranks()):
        raise node.error(f"this machine's cores and RAM can start {most} ranks at most.")
    return nproc


def _variant(preset: Preset, settings: Settings, where: str) -> tuple[int, dict[str, Any], Checks]:
    fields = editable(preset)
    values = {key: field.default for key, field in fields.items()}
    for dotted, node in settings.items():
        key = dotted.removeprefix("params.")
        if key not in fields or (_dotted(key) != dotted and not preset.command):
            raise node.error(f"{preset.name or preset.path} has no setting '{key}'. {suggest(key, fields)}")
        values[key] = fields[key].parse(node)
    steps = values.pop("steps")
    if not preset.command:
        values.pop("nproc", None)
    elif "params.steps" in settings:
        values["steps"] = str(steps)
    checks = {key.removeprefix("checks."): values.pop(key) for key in fields if key.startswith("checks.")}
    if (checks.get("max_loss_ratio") or 0) >= 1:
        raise settings["checks.max_loss_ratio"].error("checks.max_loss_ratio must be below 1; 0.5 means 50%.")
    try:
        msgspec.convert(values, schema.schema_of(_workload(preset)).params)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where}: {error}.") from None
    return steps, values, Checks(**checks)


def parse_speedups(text: str) -> list[str]:
    """The value of --speedups, as a Config holds it: `auto` first, if it is there."""
    names = _names_among([AUTO, *map(str, SpeedUp)], text, "--speedups")
    return [name for name in (AUTO, *map(str, SpeedUp)) if name in names]


def parse_only(text: str) -> list[SpeedUp]:
    """The value of `tune --only`."""
    if AUTO in map(str.strip, text.split(",")):
        raise UsageError(
            f"--only takes single speed-ups. {AUTO} needs no search: gputui run --speedups {AUTO}"
        )
    return in_order(_names_among(list(map(str, SpeedUp)), text, "--only"))


def _names_among(known: list[str], text: str, option: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise UsageError(f"{option} needs at least one of: {', '.join(known)}.")
    for name in names:
        if name not in known:
            raise UsageError(f"{option}: there is no speed-up '{name}'. {suggest(name, known)}")
    return names


def for_nodes(
    config: Config, nnodes: int, node: int, run_id: str | None, options: Mapping[str, str]
) -> Config:
    """Spreads a run over several nodes. `options` are torchrun's."""
    if run_id is not None and (not re.fullmatch(r"\w[\w.-]{0,63}", run_id, re.ASCII) or run_id == "last"):
        raise UsageError(f"--run-id takes up to 64 letters, digits, '.', '_' and '-', not '{run_id}'.")
    if node >= nnodes:
        raise UsageError(f"--node-rank counts from 0, so it must be below --nnodes ({nnodes}).")
    if nnodes == 1 and not options:
        return config
    starts_its_own_ranks = config.command is not None and not options
    if config.traits.takes_ranks and not config.traits.has_engines and nnodes > 1:
        raise UsageError(f"{config.preset} tests one machine. Run it on each node by itself.")
    if not (config.traits.takes_ranks or starts_its_own_ranks):
        raise UsageError(
            f"Only training and the card check run under torchrun, and {config.preset} is neither."
        )
    if nnodes > 1 and run_id is None:
        raise UsageError("Several nodes need the same --run-id, and GPUTUI_HOME in a folder that they share.")
    if starts_its_own_ranks:
        return msgspec.structs.replace(config, nnodes=nnodes)
    if nnodes > 1 and not {"rdzv-endpoint", "master-addr"} & set(options):
        raise UsageError("Several nodes need --rdzv-endpoint HOST:PORT or --master-addr, to find each other.")
    return msgspec.structs.replace(config, nproc=config.nproc or 1, nnodes=nnodes, rendezvous=dict(options))
