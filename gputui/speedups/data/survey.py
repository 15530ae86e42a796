"""What reading one batch twice shows of a dataset. It is done in a fork."""

from __future__ import annotations

import os
import pickle
import sys
import time
import timeit
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from gputui.speedups.data import batches, fingerprints, state, stores
from gputui.speedups.data.forks import ForkError
from gputui.speedups.data.generators import Generators
from gputui.speedups.data.reader import Reader

DRAWS = "its dataset draws random numbers"
VARIES = "its dataset gives other samples when they are read again"
_MOST_OF_A_CORE_WHILE_ASLEEP = 0.5
_MOST_FILES = 64


class Survey(NamedTuple):
    batch_index: Any
    samples: int
    read_s: float
    """For those samples, without collating them."""
    copy_s: float
    """For unpickling them."""
    collate_s: float
    core_share: float
    """How much of a core a process needs to read without a pause. Little, if it waits for a disk."""
    batch_bytes: int
    most_elements: int
    """In a tensor of the batch."""
    can_be_pinned: bool
    keeps_state: bool
    fills_a_cache: bool
    digest: bytes | None
    """That of the batch, if it is always the same."""
    why_no_cache: str | None
    sample_bytes: int
    """When it is pickled."""
    layout: Any
    """That of its batches, if they can be kept as columns."""
    kinds: list[str]
    files: list[str]
    """Some of those that reading opens."""


def survey(reader: Reader, index: Any) -> Survey:
    if reason := state.why_not_copied(reader.roots):
        raise ForkError(reason)
    reader.prepare_fork()
    keys, generators = reader.keys(index), Generators(reader.roots)
    state_before, held = state.snapshot(reader.roots), fingerprints.amount_held(reader.roots)
    generators.reseed(0)
    states, tick_s = generators.states(), _tick_s()
    began, busy_before = time.perf_counter(), _busy_s()
    samples = reader.samples(keys)
    read_s, busy_s = time.perf_counter() - began, _busy_s() - busy_before + tick_s
    why_no_cache = DRAWS if generators.states() != states else None

    kept = [stores.pickled(sample) for sample in samples] if isinstance(samples, list) else []
    first, states = batches.digest(samples), generators.states()
    began = time.perf_counter()
    batch = reader.collated(samples)
    collate_s = time.perf_counter() - began
    collate_draws = generators.states() != states
    digest = batches.digest(batch)
    if not all(tensor.is_cpu for tensor in batches.tensors_in(batch)):
        raise ForkError("its batches lie on the GPU")
    stores.pickled(batch)  # A worker that cannot send its batch hangs.
    state_after, held_after = state.snapshot(reader.roots), fingerprints.amount_held(reader.roots)

    # A fork's first steps are slow, and a second read may not need the disk.
    generators.reseed(1)
    asleep_s, opened = max(read_s - busy_s, 0), _files_opened_from_now_on()
    began, busy_before = time.perf_counter(), _busy_s()
    again = reader.samples(keys)
    busy_s = min(busy_s, time.perf_counter() - began, _busy_s() - busy_before + tick_s)
    read_s, files = busy_s + asleep_s, sorted(opened)
    if not why_no_cache and batches.digest(again) != first:
        why_no_cache = VARIES
    is_steady = not (why_no_cache or collate_draws) and batches.digest(reader.collated(again)) == digest

    # A file that is opened late, or a cache, makes no difference to the same read with the same draws.
    keeps_state = False
    if state_after != state_before or state.may_be_hidden(reader.roots):
        generators.reseed(0)
        keeps_state = (
            batches.digest(reader.batch(index)) != digest or state.snapshot(reader.roots) != state_after
        )
    if not why_no_cache:
        why_no_cache = (
            state.KEEPS_STATE if keeps_state else _why_not_kept(reader, keys, kept, first, is_steady)
        )

    has_columns = reader.makes_batches and reader.collate is default_collate and bool(kept)
    core_share = busy_s / read_s
    return Survey(
        index,
        len(keys),
        read_s,
        min(timeit.repeat(lambda: [pickle.loads(data) for data in kept], number=1, repeat=2)),
        collate_s,
        core_share if core_share < _MOST_OF_A_CORE_WHILE_ASLEEP else 1,
        batches.bytes_in(batch),
        max((tensor.numel() for tensor in batches.tensors_in(batch)), default=0),
        batches.keeps_its_types_when_pinned(batch),
        keeps_state,
        held_after - held > len(keys) / 2,
        digest if is_steady else None,
        why_no_cache,
        sum(map(len, kept)) // len(keys),
        stores.layout_of(batch, len(keys)) if has_columns else None,
        stores.kinds_in(samples[0]) if has_columns else [],
        files[:: len(files) // _MOST_FILES + 1],
    )


def _files_opened_from_now_on() -> set[str]:
    """Those that Python opens to read. The hook cannot be removed, so this is for a fork."""
    paths = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and not arguments[2] & os.O_WRONLY:
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if not path.startswith(("/proc/", "/sys/")):
                paths.add(path)

    sys.addaudithook(note)
    return paths


def _why_not_kept(
    reader: Reader, keys: list[Any], kept: list[bytes], first: bytes, is_steady: bool
) -> str | None:
    if not all(hasattr(key, "__index__") and not getattr(key, "ndim", 0) for key in keys):
        return "its sampler's indices are not whole numbers"
    if len(kept) != len(keys):
        return "its dataset reads whole batches"
    if batches.digest([pickle.loads(data) for data in kept]) != first:
        return "its samples change when they are copied"
    if reader.workers and not is_steady:
        return "its collate_fn draws from the generators of its workers"
    return None


def _tick_s() -> float:
    """The step of the clock for a process's time, which is 10 ms in some sandboxes."""
    first = time.process_time()
    while (now := time.process_time()) == first:
        pass
    return now - first


def _busy_s() -> float:
    """This process's time on a core, and in the queue for one."""
    with suppress(OSError, ValueError, IndexError):
        return time.process_time() + int(Path("/proc/self/schedstat").read_text().split()[1]) / 1e9
    return time.process_time()
