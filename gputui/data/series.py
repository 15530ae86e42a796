"""Series: a growing column of numbers by step or by time, which stays cheap to draw at any length."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_MAX_BLOCKS = 1024
_MAX_WAITING = 4_000
_QUICKER_BY_BLOCKS = 200_000


class Series:
    """Values by step or by time, in order. NaN is a value here; a missing reading is simply absent."""

    def __init__(self) -> None:
        self._waiting_x: list[float] = []
        self._waiting_y: list[float] = []
        self._size = 0
        self._y: Floats = np.empty(0)
        # While x counts up by one, as most steps do, only its start is kept.
        self._x: Floats | None = None
        self._start = 0.0
        self._first_bad: int | None = None
        self._blocks = _Blocks()

    @classmethod
    def of(cls, x: Floats, y: Floats) -> "Series":
        series = cls()
        series.extend(x.tolist(), y.tolist())
        return series

    def packed(self) -> tuple[Floats, Floats]:
        """The x and y arrays, for the cache. An x that counts up by one is stored as its start alone."""
        y = self.y
        return np.array([self._start]) if self._x is None else self._x[: len(y)], y

    @classmethod
    def unpacked(cls, x: Floats, y: Floats) -> "Series":
        series, finite = cls(), np.isfinite(y)
        series._start = float(x[0])
        series._x = x if len(x) > 1 else None
        series._y = y
        series._size = len(y)
        series._first_bad = None if finite.all() else int(finite.argmin())
        return series

    def append(self, x: float, y: float) -> None:
        self._waiting_x.append(x)
        self._waiting_y.append(y)
        if len(self._waiting_x) > _MAX_WAITING:
            self._take_in_waiting()

    def extend(self, xs: Sequence[float], ys: Sequence[float]) -> None:
        self._waiting_x += xs
        self._waiting_y += ys
        if len(self._waiting_x) > _MAX_WAITING:
            self._take_in_waiting()

    def shift(self, by: float) -> None:
        """Adds to every x."""
        self._take_in_waiting()
        self._start += by
        if self._x is not None:
            self._x = self._x[: self._size] + by

    def __len__(self) -> int:
        self._take_in_waiting()
        return self._size

    @property
    def y(self) -> Floats:
        self._take_in_waiting()
        return self._y[: self._size]

    @property
    def x(self) -> Floats:
        return self._x_at(np.arange(len(self)))

    @property
    def first(self) -> float | None:
        return float(self.y[0]) if len(self) else None

    @property
    def last(self) -> float | None:
        return float(self.y[-1]) if len(self) else None

    @property
    def span(self) -> tuple[float, float]:
        """The first and the last x of a series that is not empty."""
        low, high = self._x_at(np.array([0, len(self) - 1]))
        return float(low), float(high)

    @property
    def end(self) -> float:
        """The last x or, in an empty series, one that comes before any step."""
        return self.span[1] if len(self) else -1.0

    def at(self, x: float | None) -> float | None:
        """The value at x or, failing that, the one before it. None for x means the latest."""
        count = len(self) if x is None else self._count_through(x)
        return float(self.y[count - 1]) if count else None

    def exactly_at(self, x: float) -> float | None:
        count = self._count_through(x)
        return float(self.y[count - 1]) if count and self._x_at(np.array([count - 1]))[0] == x else None

    def between(self, low: float, high: float) -> tuple[Floats, Floats]:
        """The points with low < x <= high."""
        start, stop = self._count_through(low), self._count_through(high)
        return self._x_at(np.arange(start, stop)), self.y[start:stop]

    def after(self, x: float) -> "Series":
        """The points beyond x, to be read at once. No value is copied."""
        start, rest = self._count_through(x), Series()
        rest._y = self.y[start:]
        rest._size = len(rest._y)
        rest._start = self._start + start
        rest._x = None if self._x is None else self._x[start : self._size]
        if self._first_bad is not None and not (finite := np.isfinite(rest._y)).all():
            rest._first_bad = int(finite.argmin())
        return rest

    def latest(self, count: int) -> tuple[Floats, Floats]:
        return self._x_at(np.arange(max(len(self) - count, 0), len(self))), self.y[-count:]

    def values_between(self, low: float, high: float) -> Floats:
        return self.y[self._count_through(low) : self._count_through(high)]

    def around(self, x: float, before: int, after: int) -> tuple[Floats, Floats]:
        """The `before` values that precede x, and the `after` values from x on."""
        at = max(self._count_through(x) - 1, 0)
        return self.y[max(at - before, 0) : at], self.y[at : at + after]

    def thinned(self, most: int | None) -> tuple[Floats, Floats]:
        """An even sample of so many points at most. None gives them all."""
        if most is None or len(self) <= most:
            return self.x, self.y
        # Use a fractional stride: a whole one could fall into step with a pattern in the values.
        indices = np.linspace(0, len(self) - 1, most).astype(np.intp)
        return self._x_at(indices), self.y[indices]

    def lookup(self, xs: Floats) -> tuple[Mask, Floats]:
        """Which of these x the series has, and its values at those."""
        size = len(self)
        if not size:
            return np.zeros(len(xs), bool), self.y
        near = xs - self._start if self._x is None else np.searchsorted(self._x[:size], xs)
        indices = np.clip(near, 0, size - 1).astype(np.intp)
        found = self._x_at(indices) == xs
        return found, self.y[indices[found]]

    def first_non_finite(self) -> tuple[float, float] | None:
        self._take_in_waiting()
        if self._first_bad is None:
            return None
        return float(self._x_at(np.array([self._first_bad]))[0]), float(self._y[self._first_bad])

    def first_nan_after_a_number(self) -> tuple[float, float] | None:
        """The first NaN that follows a finite value. One before that may be a placeholder."""
        if self.first_non_finite() is None:
            return None
        found = np.flatnonzero(np.isnan(self.y) & np.logical_or.accumulate(np.isfinite(self.y)))
        return (float(self._x_at(found[:1])[0]), np.nan) if len(found) else None

    def outline(self) -> tuple[Floats, Floats]:
        """At most a few thousand points for a chart.

        Each block's extremes, and a non-finite value if it has one.
        """
        indices = self._blocks.extremes(self.y)
        return self._x_at(indices), self.y[indices]

    def extremes(self) -> tuple[Floats, Floats]:
        """A few points, in order, with the lowest and the highest finite one among them."""
        if len(self) > _QUICKER_BY_BLOCKS or self.first_non_finite():
            return self.outline()
        indices = np.sort([self.y.argmin(), self.y.argmax()])
        return self._x_at(indices), self.y[indices]

    def means(self) -> tuple[Floats, Floats]:
        """The mean of each block, at its middle."""
        indices, means = self._blocks.means(self.y)
        return self._x_at(indices), means

    def _x_at(self, indices: Indices) -> Floats:
        return indices.astype(np.float64) + self._start if self._x is None else self._x[indices]

    def _count_through(self, x: float) -> int:
        size = len(self)
        if self._x is None:
            return int(min(max(np.floor(x - self._start) + 1, 0), size))
        return int(np.searchsorted(self._x[:size], x, side="right"))

    def _take_in_waiting(self) -> None:
        """Moves the points that have been added since the last read into the arrays."""
        if not self._waiting_x:
            return
        xs, ys = np.array(self._waiting_x, np.float64), np.array(self._waiting_y, np.float64)
        self._waiting_x = []
        self._waiting_y = []
        if (np.diff(xs) <= 0).any() or (self._size and xs[0] <= self.span[1]):
            xs, ys = self._rewind_and_sort(xs, ys)
        size = self._size
        if not size:
            self._start = float(xs[0])
        if self._x is None and not np.array_equal(xs, self._start + np.arange(size, size + len(xs))):
            self._x = self.x
        if self._x is not None:
            self._x = _appended(self._x, size, xs)
        self._y = _appended(self._y, size, ys)
        self._size += len(xs)
        if self._first_bad is None and not (finite := np.isfinite(ys)).all():
            self._first_bad = size + int(finite.argmin())

    def _rewind_and_sort(self, xs: Floats, ys: Floats) -> tuple[Floats, Floats]:
        """Takes off the points from the lowest new x on, and returns them sorted among the new ones.

        At one x the later wins, but not over NaN.
        """
        kept = max(self._count_through(float(xs.min())) - 1, 0)
        xs = np.concatenate([self._x_at(np.arange(kept, self._size)), xs])
        ys = np.concatenate([self.y[kept:], ys])
        order = np.lexsort((~np.isfinite(ys), xs))
        xs, ys = xs[order], ys[order]
        keep = np.append(np.diff(xs) != 0, True)
        self._size = kept
        if self._first_bad is not None and self._first_bad >= kept:
            self._first_bad = None
        self._blocks.forget_from(kept)
        return xs[keep], ys[keep]


def _appended(buffer: Floats, size: int, values: Floats) -> Floats:
    if size + len(values) > len(buffer):
        grown = np.empty(2 * (size + len(values)))
        grown[:size] = buffer[:size]
        buffer = grown
    buffer[size : size + len(values)] = values
    return buffer


class _Blocks:
    """Summaries of equal blocks of a column. A block is summed up once, until the block size doubles."""

    def __init__(self) -> None:
        self._width = 1
        self._extremes: Indices = np.empty(0, np.intp)
        self._means: Floats = np.empty(0)

    def forget_from(self, index: int) -> None:
        blocks = min(index // self._width, len(self._means))
        self._extremes = self._extremes[self._extremes < blocks * self._width]
        self._means = self._means[:blocks]

    def extremes(self, y: Floats) -> Indices:
        if len(y) <= 2 * _MAX_BLOCKS:
            return np.arange(len(y))
        tail, _ = self._update(y)
        return np.unique(np.concatenate([self._extremes, tail, [0, len(y) - 1]]))

    def means(self, y: Floats) -> tuple[Indices, Floats]:
        _, tail = self._update(y)
        means = np.concatenate([self._means, tail])
        return np.minimum(np.arange(len(means)) * self._width + self._width // 2, len(y) - 1), means

    def _update(self, y: Floats) -> tuple[Indices, Floats]:
        """Catches up with whole blocks, and returns the summary of the unfinished one."""
        while len(y) > self._width * _MAX_BLOCKS:
            self._width = self._width * 2
            self._extremes = self._extremes[:0]
            self._means = self._means[:0]
        done, whole = len(self._means) * self._width, len(y) - len(y) % self._width
        extremes, means = _summarize(y, done, whole, self._width)
        self._extremes = np.concatenate([self._extremes, extremes])
        self._means = np.concatenate([self._means, means])
        return _summarize(y, whole, len(y), max(len(y) - whole, 1))


def _summarize(y: Floats, start: int, stop: int, width: int) -> tuple[Indices, Floats]:
    blocks = y[start:stop].reshape(-1, width)
    finite = np.isfinite(blocks)
    picks = (
        np.where(finite, blocks, np.inf).argmin(axis=1),
        np.where(finite, blocks, -np.inf).argmax(axis=1),
        finite.argmin(axis=1),
    )
    starts = np.arange(start, stop, width)
    with np.errstate(all="ignore"):
        return np.concatenate([starts + pick for pick in picks]), blocks.mean(axis=1)
