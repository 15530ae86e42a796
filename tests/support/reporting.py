"""Holding a verdict against what tests/scripts/reporting.py says that it reported."""

import json
from pathlib import Path

import pytest


def assert_shows_what_was_told(verdict):
    told = json.loads(Path("told.json").read_text())
    assert told
    for name, points in told.items():
        lowest, highest = min(points, key=lambda point: point[1]), max(points, key=lambda point: point[1])
        expected = {"last": points[-1][1], "min": lowest[1], "max": highest[1]}
        expected |= {"min_step": lowest[0], "max_step": highest[0]}
        assert verdict["metrics"]["logged"][name] == pytest.approx(expected, rel=1e-5), name


def progress_of(verdict):
    return tuple(verdict["metrics"][key] for key in ("steps", "total_steps", "epoch", "total_epochs"))
