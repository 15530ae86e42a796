"""Profiles a few of a trial's steps: how long the GPU works, on what, and where the host waits for it."""

from __future__ import annotations

import time
import warnings
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gputui.protocol.kernels import is_an_operator, kind_of
from gputui.protocol.trials import StepProfile
from gputui.torch_private.profiling import Kernel, kernels_of
from gputui.torch_private.speedups import is_profiler_on
from gputui.torch_tools.intervals import covered
from gputui.torch_tools.syncs import Syncs

_FEWEST_STEPS, _MOST_STEPS, _LEAST_S = 2, 20, 1.0
_TRIES = 2
_MOST_LINES = 3


@contextmanager
def profiling(device: torch.device) -> Iterator[torch.autograd.profiler.profile]:
    """On a GPU it records only the kernels, which hardly slows a step."""
    on_gpu = device.type == "cuda"
    options: dict[str, Any] = {"use_device": "cuda", "use_cpu": False, "use_kineto": True} if on_gpu else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.get_device_module(device).synchronize()
        profile = torch.autograd.profiler.profile(**options).__enter__()
    try:
        yield profile
    finally:
        profile.__exit__(None, None, None)


def busy_ms(kernels: list[Kernel]) -> float:
    """The time in which any of them ran."""
    return covered([(kernel.start_ms, kernel.start_ms + kernel.ms) for kernel in kernels])


class TrialProfiler:
    def __init__(self, device: torch.device) -> None:
        self.has_met_an_evaluation = False
        self._device = device

    def run(self) -> Generator[None, None, StepProfile | None]:
        """Each `yield` lets the script make a step. None if the script has torch's one profiler."""
        if is_profiler_on() or self._device.type not in ("cpu", "cuda"):
            return None
        for _ in range(_TRIES):
            self.has_met_an_evaluation = False
            profile = yield from self._profile()
            if not self.has_met_an_evaluation:
                break
        return profile

    def _profile(self) -> Generator[None, None, StepProfile | None]:
        syncs, steps, on_gpu = Syncs(), 0, self._device.type == "cuda"
        with profiling(self._device) as profile:
            if on_gpu:
                syncs.start()
            until = time.perf_counter() + _LEAST_S
            while steps < _FEWEST_STEPS or (steps < _MOST_STEPS and time.perf_counter() < until):
                yield
                steps += 1
            syncs.stop()
        kinds_ms: dict[str, float] = defaultdict(float)
        kernels = kernels_of(profile) if on_gpu else []
        for kernel in kernels:
            kinds_ms[kind_of(kernel.name, kernel=True)] += kernel.ms / steps
        for row in () if on_gpu else profile.key_averages():
            if is_an_operator(row.key):
                kinds_ms[kind_of(row.key, kernel=False)] += row.self_cpu_time_total / 1000 / steps
        if not kinds_ms:
            return None
        lines = [line for line, _ in syncs.direct_lines.most_common(_MOST_LINES)]
        return StepProfile(busy_ms(kernels) / steps if on_gpu else None, dict(kinds_ms), lines)
