import os
import shlex

import click
from click.shell_completion import CompletionItem, get_completion_class

from gputui.errors import UsageError

# click's own script lets bash split KEY=VALUE into three words, and puts a space after KEY=.
_BASH = r"""_gputui() {
    local line=${COMP_LINE:0:COMP_POINT} words kind value
    read -ra words <<<"$line"
    [[ $line == *' ' ]] && words+=('')
    local last=$((${#words[@]} - 1))
    COMPREPLY=()
    while IFS=, read -r kind value; do
        [[ ${words[last]} == *=* ]] && value=${value#*=}
        [[ $kind == plain ]] && COMPREPLY+=("$value")
    done < <(COMP_WORDS="${words[*]}" COMP_CWORD=$last _GPUTUI_COMPLETE=bash_complete "$1")
    [[ ${COMPREPLY[0]} != *= ]] || compopt -o nospace
}
complete -o default -F _gputui gputui"""


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, presets, settings and runs.

    For bash, put this in ~/.bashrc: eval "$(gputui completion bash)"
    """
    if shell == "bash":
        click.echo(_BASH)
        return
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(context.find_root().command, {}, "gputui", "_GPUTUI_COMPLETE").source())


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


def _or_a_file(items: list[CompletionItem], typed: str) -> list[CompletionItem]:
    return items if items and os.sep not in typed else [CompletionItem(typed, type="file")]
