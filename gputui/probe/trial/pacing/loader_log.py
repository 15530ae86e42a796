"""Notes what a trial's loaders give. Of a stream that is each sample, so that a lost or doubled one shows."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from gputui.protocol.trials import LoaderReport
from gputui.speedups.data import fingerprints
from gputui.speedups.data.loaders import workers_behind
from gputui.speedups.data.worker_pool import USUAL_PREFETCH
from gputui.torch_private.core import LoaderIterator
from gputui.torch_private.inspection import workers_of
from gputui.torch_private.progress import has_live_workers, ready_batches

_VALUES_A_SAMPLE = 61
"""So many of a tensor's values stand for a sample. A prime, so that they do not line up in an image."""
_FETCHES_TO_OPEN_FILES = 2
_MOST_SAMPLES = 200_000
_SHAPES_THAT_VARY, _FETCHES_FOR_SHAPES = 3, 10


class LoaderLog:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.rows = 0
        """Those of its first batch."""
        self._first_steps: list[int] = []
        self.workers: int = loader.num_workers
        self._prefetch_factor: int = loader.prefetch_factor or USUAL_PREFETCH
        self.batches_an_epoch: int | None = None
        with suppress(TypeError):
            self.batches_an_epoch = len(loader)
        self.fetches = 0
        self.notes_samples = isinstance(loader.dataset, IterableDataset)
        """`workers` checks the batches of any other dataset by itself."""
        self._loader = weakref.ref(loader)
        self._held_early: int | None = None
        self._shapes: set[tuple[torch.Size, ...]] = set()
        self._feeds_steps = False
        """Whether steps are made during its passes, unlike during those of a validation's loader."""
        self._epochs: list[list[list[Any]]] = []
        """For each pass and each batch, an excerpt of each of its parts."""
        self._complete: list[bool] = []
        self._ready: list[tuple[int, int]] = []
        self._samples = self._batch_bytes = 0

    @property
    def prefetched(self) -> int:
        return self.workers * self._prefetch_factor

    @property
    def lengths_vary(self) -> bool:
        return len(self._shapes) >= _SHAPES_THAT_VARY

    def begin_pass(self, steps_made: int) -> int:
        """Returns the number of the pass."""
        self._epochs.append([])
        self._complete.append(False)
        self._first_steps.append(steps_made)
        return len(self._epochs) - 1

    def end_pass(self, number: int) -> None:
        self._complete[number] = self.notes_samples

    def add(self, number: int, iterator: LoaderIterator, batch: object, steps_made: int) -> None:
        self.fetches += 1
        self._feeds_steps = self._feeds_steps or steps_made > self._first_steps[number]
        if self.fetches == _FETCHES_TO_OPEN_FILES:
            self._held_early = self._held()
        if has_live_workers(reading := workers_behind(iterator)):
            self.workers = workers_of(reading)
            self._ready.append((steps_made, ready_batches(reading)))
        self.notes_samples = self.notes_samples and self._samples < _MOST_SAMPLES
        if self.fetches <= _FETCHES_FOR_SHAPES:
            tensors = [part for part in _parts(batch) if isinstance(part, torch.Tensor)]
            self._shapes.add(tuple(tensor.shape[1:] for tensor in tensors))
            self._batch_bytes = self._batch_bytes or sum(tensor.nbytes for tensor in tensors)
            self.rows = self.rows or next(map(len, tensors), 0)
        if not self.notes_samples:
            return
        parts = list(_parts(batch))
        self._epochs[number].append([_excerpt(part) for part in parts])
        self._samples += len(parts[0]) if parts else 0
        if len(self._epochs[number]) == self.batches_an_epoch:  # Lightning never asks for one more.
            self.end_pass(number)

    def _held(self) -> int:
        loader = self._loader()
        return fingerprints.amount_held([loader.dataset]) if loader is not None else 0

    def _has_grown_with_its_fetches(self) -> bool:
        return self._held_early is not None and self._held() - self._held_early > self.fetches / 2

    def report(self) -> LoaderReport:
        epochs = [[checksum for batch in epoch for checksum in _checksums(batch)] for epoch in self._epochs]
        return LoaderReport(
            self.fetches,
            self.workers,
            self.prefetched,
            self._ready,
            self._batch_bytes,
            epochs,
            self._complete,
            fills_a_cache=self._feeds_steps and self._has_grown_with_its_fetches(),
        )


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
