"""Loads the verdicts of stored runs, for lists. A finished run costs one small file, and no numpy."""

import dataclasses
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from gputui.analysis.verdict import Verdict
from gputui.config.secrets import MASK
from gputui.errors import UsageError
from gputui.runs import store
from gputui.runs.folder import RunFolder

if TYPE_CHECKING:
    from gputui.hardware.jobs import ProcessInfo
    from gputui.runs.run import Run


def load_verdict(folder: RunFolder) -> Verdict:
    return RunList().verdict(folder)


def with_logged_metrics(folder: RunFolder, verdict: Verdict) -> Verdict:
    """Adds the job's own metrics to a verdict that was stored without them, which takes reading the run."""
    if verdict.metrics.logged or not folder.verdict_lacks("logged"):
        return verdict
    from gputui.analysis.metrics.logged import summaries
    from gputui.runs.run import Run

    metrics = dataclasses.replace(verdict.metrics, logged=summaries(Run(folder)))
    return msgspec.structs.replace(verdict, metrics=metrics)


class RecentCommand(NamedTuple):
    line: str
    cwd: str


class RunList:
    """All runs, newest first, kept up to date by reading only what is new or still going."""

    def __init__(self) -> None:
        self.runs: list[tuple[RunFolder, Verdict]] = []
        self.unreadable: list[store.UnreadableRun] = []
        self._finished: dict[str, tuple[RunFolder, Verdict]] = {}
        self._completed: set[str] = set()
        self._unfinished: dict[Path, tuple[Run, Verdict]] = {}

    def refresh(self) -> bool:
        """Reads the store again, and says whether anything changed."""
        runs, before, unreadable_before = [], self.runs, [run.reason for run in self.unreadable]
        self.unreadable = []
        for name in sorted(store.names()):
            folder = RunFolder(store.root() / name) if name not in self._finished else None
            try:
                runs.append((folder, self.verdict(folder)) if folder else self._finished[name])
            except UsageError:  # A damaged run does not hide the others.
                if unreadable := store.why_unreadable(RunFolder(store.root() / name)):
                    self.unreadable.append(unreadable)
        self.runs = sorted(runs, key=lambda pair: -pair[1].created)
        if unreadable_before != [run.reason for run in self.unreadable]:
            return True
        return [id(verdict) for _, verdict in before] != [id(verdict) for _, verdict in self.runs]

    def recent_commands(self, most: int) -> list[RecentCommand]:
        """The latest different commands that the user has run. One that held a secret cannot run again."""
        from gputui.config.shell_line import join_words

        metas = (folder.meta for folder, _ in self.runs)
        recent = [
            RecentCommand(join_words(meta.config.command), meta.cwd)
            for meta in metas
            if meta.config.command and not (meta.config.preset or meta.sweep or meta.config.nnodes > 1)
        ]
        return [
            command
            for command in dict.fromkeys(recent)
            if MASK not in command.line and "\n" not in command.line
        ][:most]

    def add_logged(self) -> None:
        """Makes the older runs fit to be ranked."""
        for name, (folder, verdict) in self._finished.items():
            if name not in self._completed:
                self._completed.add(name)
                self._finished[name] = folder, with_logged_metrics(folder, verdict)
        self.refresh()

    def forget(self, folder: RunFolder) -> None:
        self._finished.pop(folder.path.name, None)
        self._completed.discard(folder.path.name)
        self._unfinished.pop(folder.path, None)

    def release(self) -> None:
        """Lets go of the live runs that it holds in memory, while another screen needs the room."""
        self._unfinished.clear()

    def verdict(self, folder: RunFolder) -> Verdict:
        if stored := folder.stored_verdict():
            self.forget(folder)
            self._finished[folder.path.name] = folder, stored
            return stored
        from gputui.analysis.judge import judge
        from gputui.runs.run import Run

        known = self._unfinished.get(folder.path)
        run = known[0] if known else Run(folder)
        if run.refresh() or not known:
            self._unfinished[folder.path] = run, judge(run)
        return self._unfinished[folder.path][1]


def run_of_process(owner: "ProcessInfo", runs: Iterable[tuple[RunFolder, Verdict]]) -> RunFolder | None:
    """The run that is attached to the process, or that has started it and so has its output."""
    for folder in (folder for folder, verdict in runs if verdict.status == "running"):
        if process := folder.meta.config.process:
            if process.is_same(owner.pid, owner.started):
                return folder
            continue
        with suppress(OSError):
            streams = (os.stat(f"/proc/{owner.pid}/fd/{stream}") for stream in (1, 2))
            if any(
                stat.S_ISFIFO(status.st_mode) and folder.has_output_pipe(status.st_ino) for status in streams
            ):
                return folder
    return None
