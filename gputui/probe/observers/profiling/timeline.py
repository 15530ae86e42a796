"""Dividing wall time into computation, communication, copies and idle, with no moment counted twice."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.autograd.profiler_util import FunctionEvent

from gputui.torch_tools.intervals import covered

_PARTS = ("computation", "communication", "copies")
"""The parts in order of precedence. So communication is only the time that computation does not hide."""
_COMPILED = ("CompiledFunction", "Torch-Compiled Region", "## Call CompiledFxGraph")
_COPIES = re.compile(r"aten::(copy_|to|_to_copy|clone|contiguous|pin_memory)$")
_COLLECTIVE = re.compile(r"nccl|rccl|oneccl", re.IGNORECASE)


def split(events: Iterable[FunctionEvent], wall_us: float, *, on_cpu: bool) -> dict[str, float]:
    intervals: dict[str, list[tuple[float, float]]] = {part: [] for part in _PARTS}
    for event in events:
        part = _on_the_cpu(event) if on_cpu else _on_the_device(event)
        if part or event.name.startswith("gloo:"):
            intervals[part or "communication"].append((event.time_range.start, event.time_range.end))
    result, so_far, counted_us = {}, [], 0.0
    for part in _PARTS:
        so_far += intervals[part]
        covered_us = min(covered(so_far), wall_us)
        result[part], counted_us = covered_us - counted_us, covered_us
    return {**result, "idle": wall_us - counted_us}


def _on_the_device(event: FunctionEvent) -> str | None:
    if event.device_type == DeviceType.CPU or event.is_user_annotation:
        return None
    if event.name.startswith(("Memcpy", "Memset")):
        return "copies"
    return "communication" if _COLLECTIVE.search(event.name) else "computation"


def _on_the_cpu(event: FunctionEvent) -> str | None:
    """The part that an operator counts as. Only outermost ones count: a copy in a product is computation."""
    if not event.name.startswith(("aten::", *_COMPILED)):
        return None
    parent = event.cpu_parent
    if parent is not None and parent.name.startswith("aten::"):
        return None
    return "copies" if _COPIES.match(event.name) else "computation"
