"""Noting which samples a trial's loaders give, so that one that is lost or repeated shows."""

from __future__ import annotations

import math
import resource
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from gputui.protocol.trials import LoaderReport
from gputui.speedups.data import fingerprints, worker_renewal
from gputui.torch_private.core import LoaderIterator
from gputui.torch_private.progress import has_live_workers, ready_batches

_VALUES_A_SAMPLE = 61
"""So many of a tensor's values stand for a sample. A prime, so that they do not line up in an image."""
_FETCHES_TO_OPEN_FILES = 2
_MOST_SAMPLES = 200_000
_FOLLOWED_FETCHES = (3, 4, 5)
_STEPS_TO_LET_GO = 10


class LoaderLog:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.first_steps: list[int] = []
        self.workers: int = loader.num_workers
        self.prefetched: int = loader.num_workers * (loader.prefetch_factor or 0)
        self.batches_an_epoch: int | None = None
        with suppress(TypeError):
            self.batches_an_epoch = len(loader)
        self.fetches = 0
        self.notes_samples = True
        self._loader = weakref.ref(loader)
        self._held_early: int | None = None
        self._freshness = worker_renewal.freshness_of(loader)
        self._kept = KeptBatches()
        self._feeds_steps = False
        """Whether steps are made during its passes, unlike during those of a validation's loader."""
        self._epochs: list[list[list[Any]]] = []
        """For each pass and each batch, an excerpt of each of its parts."""
        self._complete: list[bool] = []
        self._ready: list[tuple[int, int]] = []
        self._samples = self._batch_bytes = 0

    def begin_pass(self, steps_made: int) -> int:
        """Returns the number of the pass."""
        self._epochs.append([])
        self._complete.append(False)
        self.first_steps.append(steps_made)
        return len(self._epochs) - 1

    def end_pass(self, number: int) -> None:
        self._complete[number] = self.notes_samples

    def add(self, number: int, iterator: LoaderIterator, batch: object, steps_made: int) -> None:
        self.fetches += 1
        self._feeds_steps = self._feeds_steps or steps_made > self.first_steps[number]
        if self.fetches == _FETCHES_TO_OPEN_FILES:
            self._held_early = self._held()
        if self.workers and has_live_workers(iterator):
            self._ready.append((steps_made, ready_batches(iterator)))
        self._kept.note(self.fetches, batch, steps_made)
        self.notes_samples = self.notes_samples and self._samples < _MOST_SAMPLES
        if not self.notes_samples:
            return
        parts = list(_parts(batch))
        if not self._batch_bytes:
            self._batch_bytes = sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))
        self._epochs[number].append([_excerpt(part) for part in parts])
        self._samples += len(parts[0]) if parts else 0
        if len(self._epochs[number]) == self.batches_an_epoch:  # Lightning never asks for one more.
            self.end_pass(number)

    def _held(self) -> int:
        loader = self._loader()
        return fingerprints.amount_held([loader.dataset]) if loader is not None else 0

    def _has_grown_with_its_fetches(self) -> bool:
        return self._held_early is not None and self._held() - self._held_early > self.fetches / 2

    def why_no_workers(self, steps_made: int) -> str | None:
        has_outlived_an_epoch = len(self._epochs) > 1
        most_batches = None if has_outlived_an_epoch else self.batches_an_epoch
        return self._kept.why_no_workers(steps_made, most_batches) if self._feeds_steps else None

    def report(self) -> LoaderReport:
        epochs = [[checksum for batch in epoch for checksum in _checksums(batch)] for epoch in self._epochs]
        return LoaderReport(
            epochs,
            self._complete,
            self.first_steps,
            self.workers,
            self.prefetched,
            self._ready,
            self._batch_bytes,
            fills_a_cache=self._feeds_steps and self._has_grown_with_its_fetches(),
            changed_while_read=bool(self._freshness and self._freshness.changed_while_read),
            counts_its_reads=bool(self._freshness and self._freshness.counts_its_reads),
        )


class KeptBatches:
    """Whether the script holds on to its batches, as itertools.cycle does. It follows a few early ones.

    That is harmless only as long as its loader has no workers.
    """

    def __init__(self) -> None:
        self._batches: list[list[weakref.ref[torch.Tensor]]] = []
        self._steps_then = 0
        self._would_be_pinned = torch.cuda.is_initialized()

    def note(self, fetch: int, batch: object, steps_made: int) -> None:
        """Only its outermost tensors count. Those in a list of samples may belong to the dataset."""
        if fetch not in _FOLLOWED_FETCHES:
            return
        values = (
            batch.values()
            if isinstance(batch, Mapping)
            else batch
            if isinstance(batch, (list, tuple))
            else [batch]
        )
        self._batches.append([weakref.ref(value) for value in values if isinstance(value, torch.Tensor)])
        self._steps_then = steps_made

    def why_no_workers(self, steps_made: int, most_batches: int | None) -> str | None:
        """`most_batches` is how many it might come to hold, if there is an end to that."""
        if len(self._batches) < len(_FOLLOWED_FETCHES) or steps_made < self._steps_then + _STEPS_TO_LET_GO:
            return None
        alive = [{id(part()) for part in batch if part() is not None} for batch in self._batches]
        constants = set.intersection(*alive)
        kept = min(len(batch - constants) for batch in alive)
        if kept and all(part() is not None for batch in self._batches for part in batch):
            return "the script keeps its batches, as itertools.cycle does, so they would fill shared memory"
        # A pinned batch is a copy, which holds no file open.
        if kept and not self._would_be_pinned and kept * (most_batches or math.inf) > _most_files() / 2:
            return "the script keeps a part of each batch, and each from a worker would hold a file open"
        return None


def _most_files() -> float:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _parts(batch: object) -> Iterator[Any]:
    """Its tensors on the host, and its lists of texts or numbers."""
    if isinstance(batch, torch.Tensor):
        if batch.is_cpu and batch.layout == torch.strided and not batch.is_nested and batch.numel():
            plain = batch.detach() if batch.requires_grad else batch
            yield plain if plain.dim() else plain[None]
    elif isinstance(batch, (list, tuple)) and batch:
        if isinstance(batch[0], (str, bytes, int, float)):
            yield batch
        else:
            for value in batch:
                yield from _parts(value)
    elif isinstance(batch, (str, bytes, int, float)):
        yield [batch]
    elif isinstance(batch, Mapping):
        for value in batch.values():
            yield from _parts(value)


def _excerpt(part: Any) -> Any:
    """This is done in each step, so it only copies. The checksums are made at the end."""
    if not isinstance(part, torch.Tensor):
        return list(part)
    if not part.is_contiguous():
        part = part[
            (slice(None), *(slice(None, None, size // 8 + 1) for size in part.shape[1:]))
        ].contiguous()
    rows = part.shape[0]
    width = part.numel() // rows
    stride = width // _VALUES_A_SAMPLE + 1
    return part.as_strided((rows, (width - 1) // stride + 1), (width, stride)).clone()


def _checksums(excerpts: list[Any]) -> list[int]:
    """One for each sample, or one for the whole batch if its parts differ in length."""
    parts = [part.tolist() if isinstance(part, torch.Tensor) else part for part in excerpts]
    rows: list[Any] = list(zip(*parts)) if len({len(part) for part in parts}) <= 1 else [parts]
    return [zlib.crc32(repr(row).encode()) for row in rows]
