"""`gputui open`."""

from pathlib import Path

import click

from gputui.cli import options
from gputui.errors import UsageError


@click.command("open")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--follow", is_flag=True, help="Go on reading as the file grows, until stopped.")
@options.pattern_option
@options.set_option
@options.name_option
@options.headless_option
@options.json_option
def open_file(
    file: Path,
    follow: bool,
    pattern: str | None,
    assignments: tuple[str, ...],
    name: str | None,
    headless: bool,
    as_json: bool,
) -> int:
    """Read a training log or a metrics file as a run."""
    from gputui.analysis.judge import judge
    from gputui.cli import watch
    from gputui.cli.app import open_app
    from gputui.cli.headless import print_verdict
    from gputui.config.resolve import for_file
    from gputui.logs import files
    from gputui.recorder.launch import Placement
    from gputui.recorder.sources import log
    from gputui.runs import store
    from gputui.runs.run import Run

    files.check_readable(file)
    config = for_file(file, pattern, options.changes(assignments))
    if follow:
        return watch.start_and_watch(
            config, Placement(name), headless=headless, detach=False, as_json=as_json
        )
    folder = store.create(config, name)
    try:
        log.import_into(folder)
    except (UsageError, OSError, KeyboardInterrupt):
        store.remove(folder)
        raise
    run = Run(folder)
    folder.write_verdict(judge(run))
    if options.wants_app(headless, as_json):
        return open_app(folder, started=True)
    return print_verdict(run, as_json=as_json).exit_code
