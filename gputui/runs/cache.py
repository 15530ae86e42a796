"""A long run's columns as binary, so that opening it parses only what came since. It can be deleted."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from gputui import __version__, events
from gputui.data.parts import ReportedKey
from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.protocol.series import GpuSeries, HostSeries, StepSeries

WORTH_IT_BYTES = 4_000_000
"""The cache is written once this many bytes of events are not in it."""
_NAME = "cache.npz"
_CHECKED_BYTES = 4096


class _Key(NamedTuple):
    """Where a column belongs in a run."""

    owner: Literal["rank", "logged", "timed", "reported", "node", "card"]
    number: int
    """The rank or the node."""
    name: str = ""
    card: int = 0
    by: str = ""


class Contents(msgspec.Struct):
    """What a run holds, apart from its columns."""

    stamp: str
    """What the cache was made by and from. It is trusted only while that is the same."""
    keys: list[_Key]
    """Those of the columns, in the order of their arrays."""
    read_to: dict[str, int]
    """How many bytes of each events file the cache covers, by the file's name."""
    kept: list[events.Event]
    """The records that are not columns."""
    steps: dict[int, int]
    """By rank."""
    from_log: bool | None
    damaged_lines: int
    latest_t: float
    lost_cards: list[tuple[int, int]]


def save(folder: Path, run: RunData, kept: list[events.Event], read_to: dict[str, int]) -> None:
    """Writes the cache. Where the disk is full or read-only, the next reader parses the events again."""
    columns = {key: series for key, series in _columns(run) if len(series)}
    draft = folder / f".{_NAME}.{os.urandom(4).hex()}"
    try:
        contents = Contents(
            stamp=_stamp(folder, read_to),
            keys=list(columns),
            read_to=read_to,
            kept=kept,
            steps={number: rank.steps for number, rank in run.ranks.items()},
            from_log=run.from_log,
            damaged_lines=run.damaged_lines,
            latest_t=run.latest_t,
            lost_cards=[where for where, card in run.cards.items() if card.lost],
        )
        arrays = {"header": np.frombuffer(events.to_json(contents), np.uint8)}
        for index, series in enumerate(columns.values()):
            arrays[f"x{index}"], arrays[f"y{index}"] = series.packed()  # type: ignore[assignment]
        with draft.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        draft.replace(folder / _NAME)
    except OSError:
        with suppress(OSError):
            draft.unlink()


def restore(folder: Path, run: RunData) -> Contents | None:
    """Fills an empty run from the cache. Returns None, and leaves it empty, if there is none to trust."""
    loaded = _read(folder)
    if loaded is None:
        return None
    contents, columns = loaded
    for event in contents.kept:
        run.apply(event)
    for key, series in columns.items():
        _put(run, key, series)
    for number, steps in contents.steps.items():
        run.ranks[number].steps = steps
    for where in contents.lost_cards:
        run.cards[where].lost = True
    run.from_log = contents.from_log
    run.damaged_lines = contents.damaged_lines
    run.latest_t = contents.latest_t
    run.choose_lead()
    return contents


def _columns(run: RunData) -> Iterator[tuple[_Key, Series]]:
    for number, rank in run.ranks.items():
        yield _Key("timed", number), rank.timed_ms
        for name, series in rank.columns.items():
            yield _Key("logged" if name in rank.logged else "rank", number, name), series
    for key, series in run.reported.items():
        yield _Key("reported", key.rank, key.name, by=key.by), series
    for number, node in run.nodes.items():
        for name, series in node.series.items():
            yield _Key("node", number, str(name)), series
    for (number, index), card in run.cards.items():
        for name, series in card.series.items():
            yield _Key("card", number, str(name), index), series


def _put(run: RunData, key: _Key, series: Series) -> None:
    match key.owner:
        case "timed":
            run.ranks[key.number].timed_ms = series
        case "rank":
            run.ranks[key.number].adopt(key.name, series, StepSeries.named(key.name))
        case "logged":
            run.ranks[key.number].adopt(key.name, series, None)
        case "reported":
            run.reported[ReportedKey(key.number, key.by, key.name)] = series
        case "node":
            run.nodes[key.number].series[HostSeries.named(key.name)] = series
        case "card":
            run.cards[key.number, key.card].series[GpuSeries.named(key.name)] = series


def _read(folder: Path) -> tuple[Contents, dict[_Key, Series]] | None:
    """The cache, if it is whole, this version's, and made from these very events."""
    if not (folder / _NAME).exists():
        return None
    from zipfile import BadZipFile

    try:
        with (folder / _NAME).open("rb") as file, np.load(file) as arrays:
            contents = msgspec.json.decode(arrays["header"].tobytes(), type=Contents, strict=False)
            if contents.stamp != _stamp(folder, contents.read_to):
                return None
            return contents, {
                key: Series.unpacked(arrays[f"x{index}"], arrays[f"y{index}"])
                for index, key in enumerate(contents.keys)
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


def _stamp(folder: Path, read_to: dict[str, int]) -> str:
    """The version, and a checksum of the declared series and of the last bytes read from each events file."""
    # The declarations decide where a column belongs.
    names = [f"{series}:{series.sources.value}" for series in StepSeries] + [*GpuSeries, *HostSeries]
    checksum = zlib.crc32(" ".join(names).encode())
    for name, offset in sorted(read_to.items()):
        with (folder / name).open("rb") as file:
            start = file.seek(max(offset - _CHECKED_BYTES, 0))
            checksum = zlib.crc32(file.read(offset - start), checksum)
    return f"{__version__} {checksum}"
