"""Giving a profile's time to kinds of work and to modules, by what each kernel or operator was run for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.autograd.profiler_util import FunctionEvent

from gputui.probe.observers.profiling.module_ranges import PREFIX
from gputui.protocol.kernels import KernelKind, is_an_operator, kind_of

_BACKWARD = "autograd::engine::evaluate_function"
_ENCLOSING = (
    KernelKind.COMMUNICATION,
    KernelKind.OPTIMIZER,
    KernelKind.ATTENTION,
    KernelKind.CONVOLUTIONS,
    KernelKind.NORMALIZATION,
    KernelKind.PRODUCTS,
)
"""Whatever runs inside one of these is of its kind, as a product in a convolution. The first wins."""


class Attribution:
    """On a GPU it divides the time of the kernels, and on a CPU the operators' own time. All are in µs."""

    def __init__(self, events: Sequence[FunctionEvent], *, on_cpu: bool) -> None:
        self.by_name: defaultdict[str, Counter[KernelKind]] = defaultdict(Counter)
        self.forward_us: Counter[str] = Counter()
        self.backward_us: Counter[str] = Counter()
        """By module, without its parts."""
        on_host = [event for event in events if event.device_type == DeviceType.CPU]
        kernels_us: Counter[str] = Counter()
        for event in events:
            if event.device_type != DeviceType.CPU and not event.is_user_annotation:
                kernels_us[event.name] += event.time_range.elapsed_us()
        self._makers = _makers_of_nodes(on_host)
        for event in on_host:
            if on_cpu and is_an_operator(event.name):
                own_us = event.time_range.elapsed_us() if event.is_async else event.self_cpu_time_total
                self._add(event, event.name, kind_of(event.name, kernel=False), own_us)
            for kernel in () if on_cpu else event.kernels:
                if (us := min(kernel.duration, kernels_us[kernel.name])) > 0:
                    kernels_us[kernel.name] -= us
                    self._add(event, kernel.name, kind_of(kernel.name, kernel=True), us)
        for name, us in kernels_us.items():  # Those of a CUDA graph belong to no operator.
            self.by_name[name][kind_of(name, kernel=True)] += us

    def kinds_us(self) -> Counter[KernelKind]:
        return sum(self.by_name.values(), Counter())

    def main_kind(self, name: str) -> KernelKind | None:
        kinds = self.by_name.get(name)
        return kinds.most_common(1)[0][0] if kinds else None

    def _add(self, event: FunctionEvent, name: str, kind: KernelKind, us: Any) -> None:
        self.by_name[name][_kind_within(event, kind)] += us
        module = None
        for outer in _outwards(event):
            if outer.name.startswith(_BACKWARD):
                if module := module or self._makers.get((outer.fwd_thread or 0, outer.sequence_nr)):
                    self.backward_us[module] += us
                return
            module = module or _module_of(outer)
        if module:
            self.forward_us[module] += us


def _outwards(event: FunctionEvent | None) -> Iterator[FunctionEvent]:
    while event is not None:
        yield event
        event = event.cpu_parent


def _module_of(event: FunctionEvent) -> str | None:
    name: str = event.name
    return name[len(PREFIX) :] if name.startswith(PREFIX) else None


def _kind_within(event: FunctionEvent, own: KernelKind) -> KernelKind:
    kinds = {own} & {KernelKind.COMMUNICATION}
    for outer in _outwards(event):
        if outer.name.startswith((PREFIX, _BACKWARD)):  # A closure runs both passes inside the optimizer.
            break
        kind = kind_of(outer.name, kernel=False)
        if outer.name == "aten::_to_copy":  # Autocast makes its casts inside the operator.
            return kind
        if kind is not KernelKind.OPTIMIZER or _is_the_update(outer, event):
            kinds.add(kind)
    found = next((kind for kind in _ENCLOSING if kind in kinds), own)
    return kind_of(event.name, kernel=False) if found is KernelKind.OTHER else found


def _is_the_update(step: Any, event: FunctionEvent) -> bool:
    """Whether an event comes after any backward pass that an optimizer's closure has run."""
    if not hasattr(step, "closure_end_us"):
        passes = [child for child in step.cpu_children if child.name.startswith((_BACKWARD, PREFIX))]
        step.closure_end_us = max((child.time_range.end for child in passes), default=0)
    return bool(event.time_range.start >= step.closure_end_us)


def _makers_of_nodes(events: Sequence[FunctionEvent]) -> dict[tuple[int, int], str | None]:
    """The module in which each autograd node was made, by its thread and its number.

    What activation checkpointing runs again counts as backward. The optimizer, and a loss that is computed
    outside any module, belong to no module.
    """
    makers = {}
    # Operators that make no node have the number of the next one that does, so the last wins.
    for event in sorted(events, key=lambda event: event.time_range.start):
        if event.sequence_nr >= 0 and not event.fwd_thread:
            makers[event.thread, event.sequence_nr] = next(
                filter(None, map(_module_of, _outwards(event))), None
            )
    return makers
