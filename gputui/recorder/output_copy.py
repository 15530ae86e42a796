"""Copying what a log gains to a run's output, which so keeps the lines that a rotation takes away."""

import codecs
from contextlib import suppress
from pathlib import Path

from gputui.encodings import encoding_of
from gputui.logs import endings
from gputui.runs.folder import RunFolder
from gputui.runs.rotation import RotatingTail


class OutputCopy:
    def __init__(self, path: Path, folder: RunFolder, offset: int = 0) -> None:
        self.tail = RotatingTail(path, backlog_bytes=endings.TAIL_BYTES, offset=offset)
        self._output_path = folder.output_path()
        self._decoder: codecs.IncrementalDecoder | None = None

    def catch_up(self, *, is_last: bool = False) -> None:
        for chunk in self.tail.chunks(is_last=is_last):
            self._decoder = self._decoder or codecs.getincrementaldecoder(encoding_of(chunk))("replace")
            # The journal reports a full disk.
            with suppress(OSError), self._output_path.open("ab") as output:
                output.write(self._decoder.decode(chunk).encode())
