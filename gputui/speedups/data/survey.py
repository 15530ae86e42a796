"""What reading one batch twice shows of a dataset. It is done in a fork."""

from __future__ import annotations

import operator
import pickle
import time
import timeit
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from gputui.speedups.data import batches, fingerprints, stores
from gputui.speedups.data.dataset_watch import numbers_of
from gputui.speedups.data.forks import ForkError
from gputui.speedups.data.generators import Generators
from gputui.speedups.data.reader import Reader

DRAWS = "its dataset draws random numbers"
VARIES = "its dataset gives other samples when they are read again"
_MOST_OF_A_CORE_WHILE_ASLEEP = 0.5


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
    can_be_pinned: bool
    counts_its_reads: bool
    fills_a_cache: bool
    digest: bytes | None
    """That of the batch, if it is always the same."""
    why_no_cache: str | None
    sample_bytes: int
    """When it is pickled."""
    layout: Any
    """That of its batches, if they can be kept as columns."""
    kinds: list[str]


def survey(reader: Reader, index: Any) -> Survey:
    reader.prepare_fork()
    keys, generators = reader.keys(index), Generators(reader.roots)
    numbers, held = numbers_of(reader.dataset), fingerprints.amount_held([reader.dataset])
    states, tick_s = generators.states(), _tick_s()
    began, busy_before = time.perf_counter(), _busy_s()
    samples = reader.samples(keys)
    read_s, busy_s = time.perf_counter() - began, _busy_s() - busy_before + tick_s
    why_no_cache = DRAWS if generators.states() != states else None
    numbers_after, held_after = numbers_of(reader.dataset), fingerprints.amount_held([reader.dataset])
    moves = map(operator.sub, numbers_after, numbers) if len(numbers) == len(numbers_after) else ()
    counts_its_reads = len(keys) in map(abs, moves)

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

    # A fork's first steps are slow, and a second read may not need the disk.
    generators.reseed(1)
    asleep_s = max(read_s - busy_s, 0)
    began, busy_before = time.perf_counter(), _busy_s()
    again = reader.samples(keys)
    busy_s = min(busy_s, time.perf_counter() - began, _busy_s() - busy_before + tick_s)
    read_s = busy_s + asleep_s
    if not why_no_cache and batches.digest(again) != first:
        why_no_cache = VARIES
    is_steady = not (why_no_cache or collate_draws) and batches.digest(reader.collated(again)) == digest
    if not why_no_cache:
        why_no_cache = _why_not_kept(reader, keys, kept, first, is_steady)
    if not (why_no_cache or reader.workers) and numbers_of(reader.dataset) != numbers_after:
        why_no_cache = "its dataset keeps count of what it reads"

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
        batches.keeps_its_types_when_pinned(batch),
        counts_its_reads,
        held_after - held > len(keys) / 2,
        digest if is_steady else None,
        why_no_cache,
        sum(map(len, kept)) // len(keys),
        stores.layout_of(batch, len(keys)) if has_columns else None,
        stores.kinds_in(samples[0]) if has_columns else [],
    )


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
