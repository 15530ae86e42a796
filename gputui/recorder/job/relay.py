"""The process that stores a job's output. Its argument is the file, and its stdin is the job's pipe.

It does nothing else and outlives the recorder, so that the job's writes never fail or wait, whatever becomes
of the store. Its stdout is a socket. For each byte that comes there it stores all that the pipe holds, and
answers whether anything has been lost.
"""

import os
import queue
import select
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from gputui.runs.overflow import OverflowingFile

PIPE_BYTES = 1 << 20
ALL_STORED, SOME_LOST = b"+", b"-"
_OUTPUT, _RECORDER = 0, 1
_MAX_WAITING_CHUNKS = 64
_TIMEOUT_S = 1.0
"""A slow disk may slow a flood of output, as it would bare. One that takes longer for a chunk is hung."""
_SMALL_CHUNK_BYTES, _GATHERING_S = 16_000, 0.005
_ANSWER_THE_RECORDER = b""


class Relay:
    def __init__(self, path: Path) -> None:
        self._file = OverflowingFile(path)
        self._chunks: queue.Queue[bytes] = queue.Queue(_MAX_WAITING_CHUNKS)
        self._is_hung = self._has_lost_some = False

    def run(self) -> None:
        threading.Thread(target=self._store, daemon=True).start()
        sources = [_OUTPUT, _RECORDER]
        while True:
            ready = select.select(sources, [], [])[0]
            # One read takes all that the pipe holds, so it covers what came before the question.
            if _RECORDER in ready and not _has_asked():
                sources.remove(_RECORDER)
            if _OUTPUT in ready and not self._take_a_chunk():
                break
            if _RECORDER in ready and _RECORDER in sources:
                self._queue(_ANSWER_THE_RECORDER)
        self._chunks.join()
        self._file.move_back()

    def _take_a_chunk(self) -> bool:
        """Says whether the pipe is still open."""
        if chunk := os.read(_OUTPUT, PIPE_BYTES):
            self._queue(chunk)
            if len(chunk) < _SMALL_CHUNK_BYTES:
                time.sleep(_GATHERING_S)
        return bool(chunk)

    def _queue(self, chunk: bytes) -> None:
        try:
            self._chunks.put(chunk, block=not self._is_hung, timeout=_TIMEOUT_S)
            self._is_hung = False
        except queue.Full:
            self._is_hung = self._has_lost_some = True

    def _store(self) -> None:
        while True:
            chunk = self._chunks.get()
            if chunk == _ANSWER_THE_RECORDER:
                self._file.move_back()
                with suppress(OSError):
                    os.write(_RECORDER, SOME_LOST if self._has_lost_some else ALL_STORED)
            elif self._file.write(chunk) < len(chunk):
                self._has_lost_some = True
            self._chunks.task_done()


def _has_asked() -> bool:
    """False if the recorder has gone."""
    try:
        return bool(os.read(_RECORDER, 1))
    except OSError:
        return False


if __name__ == "__main__":
    Relay(Path(sys.argv[1])).run()
