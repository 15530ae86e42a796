"""`gputui completion`."""

import click
from click.shell_completion import get_completion_class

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
