"""How fast each preset ran on the cards that were really measured. benchmarks/presets.py writes the file."""

from functools import cache
from pathlib import Path
from typing import Any

import msgspec

FILE = Path(__file__).with_name("references.json")


class PresetWork(msgspec.Struct, frozen=True, kw_only=True):
    """What was run, and on which card. A run is held against a reference only if all of it is the same."""

    card: str
    workload: str
    steps: int
    params: dict[str, Any]
    nproc: int | None = None
    backend: str | None = None
    revision: int = 1
    """Of the workload's code."""


class Reference(msgspec.Struct, frozen=True, kw_only=True):
    preset: str
    work: PresetWork
    step_ms: float | None = None
    """The median step. The card check has `tflops` in its place, as its steps last a set time."""
    tflops: float | None = None
    engine: str | None = None
    power_limit_w: float | None = None
    driver: str | None = None
    cuda: str | None = None
    torch: str | None = None
    transformers: str | None = None
    python: str | None = None
    gputui: str | None = None
    measured: str = ""
    """The date."""


@cache
def all_references() -> list[Reference]:
    return msgspec.json.decode(FILE.read_bytes(), type=list[Reference])


def reference_for(work: PresetWork) -> Reference | None:
    """The reference for exactly this work. Another card or other settings get None, never a guess."""
    return next((reference for reference in all_references() if reference.work == work), None)
