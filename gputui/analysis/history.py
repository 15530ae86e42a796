"""The verdicts of stored runs. A finished run costs one small file, and no import of numpy."""

from pathlib import Path
from typing import TYPE_CHECKING

from gputui.runs import store
from gputui.runs.folder import RunFolder
from gputui.runs.verdict import Verdict

if TYPE_CHECKING:
    from gputui.runs.run import Run


def verdict_in(folder: RunFolder) -> Verdict:
    return Latest().verdict(folder)


class Latest:
    """The newest runs, kept up to date without reading a live one from its start each time."""

    def __init__(self, count: int | None = None) -> None:
        self.runs: list[tuple[RunFolder, Verdict]] = []
        self._count = count
        self._unfinished: dict[Path, Run] = {}

    def refresh(self) -> None:
        self.runs = [(folder, self.verdict(folder)) for folder in store.scan()[0][: self._count]]

    def verdict(self, folder: RunFolder) -> Verdict:
        if stored := folder.stored_verdict():
            self._unfinished.pop(folder.path, None)
            return stored
        from gputui.analysis.judge import judge
        from gputui.runs.run import Run

        run = self._unfinished[folder.path] = self._unfinished.get(folder.path) or Run(folder)
        run.meta = folder.meta
        run.refresh()
        return judge(run)
