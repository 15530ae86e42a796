"""From a preset and the user's changes to a validated Config, for a GPU and for a CPU."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import inspect

from gputui.config import schema
from gputui.config.model import Checks, Config, OnCpu
from gputui.config.presets import Preset, Settings
from gputui.config.values import Field, fields_of
from gputui.config.yamlfile import Node
from gputui.errors import UsageError, suggest

DEFAULT_STEPS = 100
_STEPS = Field.of("steps", inspect.type_info(schema.Steps), DEFAULT_STEPS)
_RAM_GB = Field.of("ram_gb", inspect.type_info(schema.RamGb))
_DEVICE = re.compile(r"auto|cpu|mps|(cuda|xpu)(:(0|[1-9]\d?))?")


def resolve(preset: Preset, changes: Mapping[str, str] | None = None, device: str = "auto") -> Config:
    """`changes` are keyed as --set takes them, and beat the CPU settings too."""
    user = {_dotted(key): Node(text, f"{key}={text}") for key, text in (changes or {}).items()}
    on_cpu = dict(preset.on_cpu)
    ram_gb = _parse(_RAM_GB, on_cpu.pop("ram_gb")) if "ram_gb" in on_cpu else None
    steps, params, checks = _variant(preset, preset.settings | user, str(preset.path))
    cpu = _variant(preset, preset.settings | on_cpu | user, f"{preset.path}, on a CPU")
    return Config(
        preset=preset.name,
        description=preset.description,
        workload=_workload(preset),
        steps=steps,
        params=params,
        checks=checks,
        device=check_device(device),
        on_cpu=OnCpu(*cpu, ram_gb=ram_gb),
    )


def check_device(device: str) -> str:
    if not _DEVICE.fullmatch(device):
        raise UsageError(f"--device cannot be '{device}'. Choose from: auto, cpu, cuda, cuda:N, mps, xpu.")
    return device


def editable(preset: Preset) -> dict[str, Field]:
    """Everything that can be changed, keyed as --set takes it."""
    workload = schema.WORKLOADS[_workload(preset)]
    checks = {f"checks.{name}": field for name, field in fields_of(workload.checks).items()}
    return {"steps": _STEPS} | fields_of(workload.params) | checks


def value_of(config: Config, key: str) -> Any:
    """The value of one of the keys of `editable`."""
    section, _, name = _dotted(key).partition(".")
    if section == "params":
        return config.params[name]
    return getattr(config.checks, name) if name else config.steps


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    changes = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip()):
            raise UsageError(f"--set takes KEY=VALUE, such as lr=1e-4, not '{assignment}'.")
        changes[key.strip()] = text
    return changes


def _dotted(key: str) -> str:
    return key if key == "steps" or key.startswith(("params.", "checks.")) else f"params.{key}"


def _workload(preset: Preset) -> str:
    if preset.workload is None:
        raise UsageError(f"{preset.path}: a preset needs 'workload' or 'extends'.")
    name = preset.workload.text("workload")
    if name not in schema.WORKLOADS:
        raise preset.workload.error(f"there is no workload '{name}'. {suggest(name, schema.WORKLOADS)}")
    return name


def _variant(preset: Preset, settings: Settings, where: str) -> tuple[int, dict[str, Any], Checks]:
    fields = editable(preset)
    values = {key: field.default for key, field in fields.items()}
    for dotted, node in settings.items():
        key = dotted.removeprefix("params.")
        if key not in fields or _dotted(key) != dotted:
            raise node.error(f"{_workload(preset)} has no setting '{key}'. {suggest(key, fields)}")
        values[key] = _parse(fields[key], node)
    steps = values.pop("steps")
    checks = {key.removeprefix("checks."): values.pop(key) for key in fields if key.startswith("checks.")}
    try:
        msgspec.convert(values, schema.WORKLOADS[_workload(preset)].params)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where}: {error}.") from None
    return steps, values, Checks(**checks)


def _parse(field: Field, node: Node) -> Any:
    try:
        return field.parse(node.text(field.name))
    except ValueError as error:
        raise node.error(f"{field.name} {error}") from None
