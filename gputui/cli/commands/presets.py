"""`gputui presets`."""

import sys

import click

from gputui.cli import completers, options
from gputui.errors import UsageError


@click.command()
@click.argument("name", required=False, shell_complete=completers.presets)
@options.json_option
def presets(name: str | None, as_json: bool) -> None:
    """List the presets, or show one with all that --set can change."""
    if name is None:
        _list(as_json)
    else:
        _show(name, as_json)


def _list(as_json: bool) -> None:
    from gputui.config.presets import available, load
    from gputui.config.resolve import resolve
    from gputui.report.text.lines import strong, table, text
    from gputui.report.text.terminal import Terminal

    configs = []
    for name in available():
        try:
            configs.append(resolve(load(name)))
        except UsageError as error:
            Terminal(sys.stderr).print([text(f"gputui: {error}")])
    rows = [[strong(config.preset or "", "accent"), text(config.description)] for config in configs]
    options.print_result(configs, as_json, lambda width: table(rows, width))


def _show(name: str, as_json: bool) -> None:
    from gputui.config.presets import load
    from gputui.config.resolve import editable, resolve, value_of
    from gputui.config.values import format_value
    from gputui.report.text.lines import muted, strong, table, text, wrap

    preset = load(name)
    config = resolve(preset)
    rows = [[muted("key"), muted("value"), muted("on a CPU"), []]]
    for key, field in editable(preset).items():
        value, on_cpu = value_of(config, key), value_of(config.for_device("cpu"), key)
        cpu_cell = text(format_value(on_cpu)) if on_cpu != value else []
        rows.append([text(key), strong(format_value(value)), cpu_cell, muted(field.hint)])
    title, description = strong(preset.name, "accent"), text(config.description)
    options.print_result(
        config, as_json, lambda width: [title, *wrap(description, width), [], *table(rows, width)]
    )
