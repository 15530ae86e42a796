"""Reading a run from its folder. A live run, a finished one and a recording are all read by this."""

from pathlib import Path

from gputui import events
from gputui.analysis.judge import judge
from gputui.analysis.verdict import Verdict
from gputui.data.run import RunData
from gputui.runs import cache
from gputui.runs.folder import RunFolder
from gputui.runs.tail import StoredTail


class Run(RunData):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder.meta, str(folder.path))
        self.folder = folder
        self._tails: dict[Path, StoredTail] = {}
        self._kept: list[events.Event] = []
        """The records that are not columns, for the cache."""
        if cached := cache.restore(folder.path, self):
            self._kept = cached.kept
            paths = {folder.path / name: offset for name, offset in cached.read_to.items()}
            self._tails = {path: folder.tail(path, offset) for path, offset in paths.items()}
        cached_bytes = self._read_bytes
        self.refresh()
        if self._read_bytes - cached_bytes > cache.WORTH_IT_BYTES:
            read_to = {path.name: tail.read_to for path, tail in self._tails.items()}
            cache.save(folder.path, self, self._kept, read_to)

    def refresh(self) -> bool:
        """Reads what has been added, and says whether anything changed."""
        before = (self.live, self.write_problem, self.stop_requested, self._read_bytes)
        # Asked first: a recorder that is gone by now has written all that it ever will.
        self.live = self.folder.is_live()
        self.write_problem = self.folder.problem()
        for path in self.folder.events_paths():
            for line in self._tails.setdefault(path, self.folder.tail(path)).lines():
                self._take(line)
        # Asked last: a request to stop comes before the exit that it causes.
        self.stop_requested = self.folder.stop_requested()
        return before != (self.live, self.write_problem, self.stop_requested, self._read_bytes)

    def verdict(self) -> Verdict:
        """The recorder's verdict once there is one. Until then, and if it is lost, what the events say."""
        return self.folder.stored_verdict() or judge(self)

    @property
    def _read_bytes(self) -> int:
        return sum(tail.read_to for tail in self._tails.values())

    def _take(self, line: bytes) -> None:
        event = events.decode(line)
        if event is None:
            self.damaged_lines += 1
            return
        if not isinstance(event, events.Routine):
            self._kept.append(event)
        self.apply(event)
