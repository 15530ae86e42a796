"""Opening a log as `gputui open` does, in this process."""

from gputui.cli.importing import store_runs
from gputui.config.resolve import for_file
from gputui.runs.run import Run


def opened(path, *, pattern=None, only=None, loss=None):
    """The runs, by name."""
    folders = store_runs(for_file(path, pattern, {}), None, only, loss)
    return {folder.meta.name: Run(folder) for folder in folders}


def only_run(path, **options):
    (run,) = opened(path, **options).values()
    return run


def values(run, name):
    series = run.lead.column(name)
    return dict(zip(map(int, series.x), series.y.tolist(), strict=True))
