"""The formats that a run can be exported to."""

from collections.abc import Callable
from typing import NamedTuple, TextIO

from gputui.analysis.verdict import Verdict
from gputui.report.export import markdown, table, trackers
from gputui.report.export.page import document
from gputui.report.text.terminal import DEFAULT_WIDTH, as_text
from gputui.report.views import whole_run
from gputui.runs.run import Run


class FileFormat(NamedTuple):
    key: str
    """Chooses it on the verdict screen."""
    suffix: str
    write: Callable[[Run, Verdict, TextIO], None]


class Tracker(NamedTuple):
    key: str
    send: trackers.Send


def _write_text(run: Run, verdict: Verdict, file: TextIO) -> None:
    file.write(as_text(whole_run.report(run, verdict, DEFAULT_WIDTH, color=False)))


FORMATS: dict[str, FileFormat | Tracker] = {
    "csv": FileFormat("c", ".csv", table.write_csv),
    "markdown": FileFormat("m", ".md", markdown.write_run),
    "text": FileFormat("t", ".txt", _write_text),
    "html": FileFormat("h", ".html", document.write_run),
    "tensorboard": Tracker("b", trackers.to_tensorboard),
    "mlflow": Tracker("f", trackers.to_mlflow),
    "wandb": Tracker("w", trackers.to_wandb),
}
