"""Tab completion for presets, runs, settings and speed-ups."""

import os
import shlex
from collections.abc import Iterable

import click
from click.shell_completion import CompletionItem

from gputui.errors import UsageError


def presets(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from gputui.config.presets import available

    return _or_a_file([CompletionItem(name) for name in available() if name.startswith(typed)], typed)


def runs(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from gputui.runs import store

    metas = [folder.meta for folder in store.scan()[0]]
    # A name that a shell would have to quote is left to its id.
    names = [meta.name for meta in metas if meta.name.isprintable() and shlex.quote(meta.name) == meta.name]
    words = dict.fromkeys(["last", *names, *(meta.id for meta in metas)])
    return _or_a_file([CompletionItem(word) for word in words if word.startswith(typed)], typed)


def settings(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from gputui.config.presets import load, of_command
    from gputui.config.resolve import editable

    given = context.params
    named = given.get("preset") or given.get("preset_name") or next(iter(given.get("names") or ()), None)
    try:
        fields = editable(load(named) if named else of_command(["command"]))
    except UsageError:
        return []
    key, equals, _ = typed.partition("=")
    if equals:
        words = [f"{key}={choice}" for choice in (fields[key].choices if key in fields else ())]
    else:
        words = [f"{name}=" for name in fields]
    return [CompletionItem(word) for word in words if word.startswith(typed)]


def speedups(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from gputui.protocol.speedups import SpeedUp

    return _next_in_a_list(SpeedUp, typed)


def auto_or_speedups(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    from gputui.protocol.speedups import AUTO, SpeedUp

    return _next_in_a_list([AUTO, *SpeedUp], typed)


def _next_in_a_list(names: Iterable[str], typed: str) -> list[CompletionItem]:
    done, comma, last = typed.rpartition(",")
    return [CompletionItem(f"{done}{comma}{name}") for name in names if name.startswith(last)]


def _or_a_file(items: list[CompletionItem], typed: str) -> list[CompletionItem]:
    return items if items and os.sep not in typed else [CompletionItem(typed, type="file")]
