"""`gputui rm`."""

import functools

import click

from gputui.cli import completers
from gputui.errors import UsageError


@click.command()
@click.argument("references", metavar="RUN...", shell_complete=completers.runs, nargs=-1, required=True)
def rm(references: tuple[str, ...]) -> None:
    """Remove runs. If any of them cannot be removed, none is."""
    from gputui.runs import store

    folders, scan = {}, functools.cache(store.scan)
    for reference in references:
        folder, *others = store.matching(reference, scan)
        if others:
            ids = ", ".join(match.meta.id for match in [folder, *others][:5])
            raise UsageError(f"{len(others) + 1} runs are named '{reference}'. Use their ids: {ids}.")
        store.check_removable(folder)
        folders[folder.path] = folder
    for folder in folders.values():
        left = store.remove(folder)
        click.echo(
            f"Removed {folder.path.name}." + (f" {store.about_what_is_left(folder, left)}" if left else "")
        )
