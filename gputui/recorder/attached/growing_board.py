"""Reading a job's event files while it writes them."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gputui import events
from gputui.logs import boards
from gputui.logs.boards import Board
from gputui.logs.reader import steps_records
from gputui.logs.scalars import Scalars
from gputui.logs.steps import Values
from gputui.logs.tfevents import EventParser
from gputui.protocol.logged import SeriesName
from gputui.protocol.notices import Topic
from gputui.protocol.reporters import Witness
from gputui.protocol.series import StepSeries
from gputui.runs.tail import Tail


class GrowingBoard:
    """Of several runs in the files, it follows the latest that has a loss, and then keeps to that."""

    def __init__(self) -> None:
        self.followed: Path | None = None
        """The first file of that run."""
        self._files: dict[Path, tuple[Tail, EventParser]] = {}
        self._loss_tag: str | None = None
        self._sent_up_to: defaultdict[SeriesName, int] = defaultdict(int)
        self._said: set[str] = set()

    def __contains__(self, name: Path) -> bool:
        return name in self._files

    def add_file(self, name: Path, path: Path) -> None:
        """`name` is its path as the job knows it, and `path` the way to it from here."""
        self._files[name] = Tail(path), EventParser(name)

    def records(self) -> Iterator[events.Record]:
        """What is new. There is nothing until a loss has come."""
        has_grown = False
        for tail, parser in self._files.values():
            for chunk in tail.chunks():
                has_grown = True
                parser.feed(chunk)
        if not (has_grown and (found := self._the_run())):
            return
        board, scalars = found
        yield from self._new_steps(scalars)
        for file in board.files:
            if file.damage and self._is_news("damage"):
                yield events.Notice(t=time.time(), topic=Topic.UNREAD_LOSS, text=file.damage)
            if (file.trainers_max_steps or 0) > 0 and self._is_news("total"):
                yield events.Progress(t=time.time(), by=Witness.LOG, total_steps=file.trainers_max_steps)

    def _the_run(self) -> tuple[Board, Scalars] | None:
        # Copies, as sorting them into runs renames their tags.
        files = [replace(parser.result()) for _, parser in self._files.values()]
        found = boards.boards_of([file for file in files if file.tags], may_merge_up_to=Path("/"))
        for board in reversed(found):
            if not board.tags or self.followed not in (None, *(file.path for file in board.files)):
                continue
            scalars = Scalars(board, self._loss_tag if self._loss_tag in board.tags else None)
            if StepSeries.LOSS in scalars.columns:
                self.followed, self._loss_tag = self.followed or board.files[0].path, scalars.loss_tag
                return board, scalars
        return None

    def _new_steps(self, scalars: Scalars) -> Iterator[events.Record]:
        rows: defaultdict[int, Values] = defaultdict(dict)
        for name, column in scalars.columns.items():
            sent_up_to = self._sent_up_to[name]
            for step, value in column.items():
                if step > sent_up_to:
                    rows[step][name] = value
                elif name == StepSeries.LOSS and not math.isfinite(value) and self._is_news("nan"):
                    # The job may have gone back, to steps that were finite when they were sent.
                    yield events.NonFinite(t=time.time(), step=step, name=str(name), value=value)
            self._sent_up_to[name] = max([sent_up_to, *column])
        yield from steps_records(rows)

    def _is_news(self, about: str) -> bool:
        is_news = about not in self._said
        self._said.add(about)
        return is_news
