"""Adds up stretches of time that may overlap, as kernels on several streams do."""

from __future__ import annotations


def covered(intervals: list[tuple[float, float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        if end > reached:
            total, reached = total + end - max(start, reached), end
    return total
