"""A long run's columns as binary, so that opening it parses only what came since. It can be deleted."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from gputui import __version__, events
from gputui.runs.series import Series

WORTH_IT_BYTES = 4_000_000
"""Of events that the cache does not hold yet."""
_NAME = "cache.npz"
_CHECKED_BYTES = 4096


class Contents(msgspec.Struct):
    """What a run holds, apart from its columns."""

    read_to: dict[str, int]
    """By the name of each events file."""
    kept: list[events.Event]
    """The records that are not columns."""
    steps: dict[int, int]
    from_log: bool | None
    damaged_lines: int
    latest_t: float
    lost_cards: list[tuple[int, int]]


Key = tuple[str, int, int, str]
"""What a column belongs to (rank, timed, node or card), its numbers, and its name."""


class _Header(msgspec.Struct):
    gputui: str
    fingerprint: int
    contents: Contents
    keys: list[Key]


def save(folder: Path, contents: Contents, columns: dict[Key, Series]) -> None:
    """Where the disk is full or read-only, the next reader parses the events again."""
    draft = folder / f".{_NAME}.{os.urandom(4).hex()}"
    try:
        header = _Header(__version__, _fingerprint(folder, contents), contents, list(columns))
        arrays = {"header": np.frombuffer(events.to_json(header), np.uint8)}
        for index, series in enumerate(columns.values()):
            arrays[f"x{index}"], arrays[f"y{index}"] = series.packed()  # type: ignore[assignment]
        with draft.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        draft.replace(folder / _NAME)
    except OSError:
        with suppress(OSError):
            draft.unlink()


def load(folder: Path) -> tuple[Contents, dict[Key, Series]] | None:
    """None unless it is whole, this version's, and made from these very events."""
    if not (folder / _NAME).exists():
        return None
    from zipfile import BadZipFile

    try:
        with (folder / _NAME).open("rb") as file, np.load(file) as arrays:
            header = msgspec.json.decode(arrays["header"].tobytes(), type=_Header, strict=False)
            if (header.gputui, header.fingerprint) != (__version__, _fingerprint(folder, header.contents)):
                return None
            return header.contents, {
                key: Series.unpacked(arrays[f"x{index}"], arrays[f"y{index}"])
                for index, key in enumerate(header.keys)
            }
    except (
        OSError,
        ValueError,
        LookupError,
        EOFError,
        RuntimeError,
        BadZipFile,
        msgspec.DecodeError,
    ):
        return None


def _fingerprint(folder: Path, contents: Contents) -> int:
    """Of the bytes just before where each file was read to."""
    fingerprint = 0
    for name, offset in sorted(contents.read_to.items()):
        with (folder / name).open("rb") as file:
            start = file.seek(max(offset - _CHECKED_BYTES, 0))
            fingerprint = zlib.crc32(file.read(offset - start), fingerprint)
    return fingerprint
