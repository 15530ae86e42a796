"""One kind of call of a module, such as its training calls: what is known of it, and its graphs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gputui.speedups.budgets import RecheckTimer
from gputui.speedups.check.footprint import Footprint
from gputui.speedups.check.rehearsal import Used
from gputui.speedups.check.values import flatten
from gputui.speedups.replay.backward_use import BackwardUse, BackwardWatch
from gputui.speedups.replay.graphed_pass import GraphedPass
from gputui.speedups.replay.padding import Padding, first_tokens
from gputui.torch_private import speedups as private
from gputui.torch_tools.patching import AnyFunction, Patches

_SHORTEST_CALL_S = 80e-6
"""A replay takes nearly as long."""
_LAG_OF_A_BUSY_GPU = 2
"""The GPU needs so many times as long for a forward pass as the host needs to launch it."""
_LONGEST_CALL_TO_TRY_S = 0.01
"""A shorter one is cheap to capture, and the rest of its step may leave the GPU idle."""
_BUSY_CALLS, _BETWEEN_BUSY_CALLS_S = 3, 0.5
_CALLS_TO_WAIT_FOR_BACKWARD = 4
_MOST_GRAPHS, _MOST_USES = 64, 3
_MOST_SHAPES_COUNTED = 2_000
_FEWEST_SIGHTINGS, _MOST_SIGHTINGS = 2, 20
_PADDED_SHAPES_AT_ONCE = 24
_EARLY_CALLS, _CALLS_THAT_REPAY = 32, 100
_LENGTHS_THAT_VARY = 3


class CallKind:
    def __init__(self, device: torch.device) -> None:
        self.footprint = Footprint(device)
        self.use = BackwardUse()
        self.graphs: dict[Hashable, list[GraphedPass]] = {}
        """By signature. There are several for a module that is called again before its backward pass."""
        self.recheck = RecheckTimer()
        self.is_refused = False
        self.is_followed = False
        """Whether the footprint is of the module as it is now."""
        self.host_s: float | None = None
        """How long the host takes to launch a plain forward pass."""
        self._next_timing_at = 0.0
        self._busy_calls = 0
        """So many in a row have kept the GPU busy. One may only have met another process's work."""
        self.padding: Padding | None = None
        self.may_be_padded = self.may_be_lean = True
        self.lengths: set[int] = set()
        self.padded_calls: Counter[int] = Counter()
        """By the length that they are first padded to."""
        self.layouts: set[Hashable] = set()
        self.wasted_captures = self.failed_captures = 0
        self._calls = self._calls_followed = 0
        self._sightings: Counter[Hashable] = Counter()

    def note(self, layout: Hashable, tensors: list[Tensor]) -> None:
        """Takes a call that is not replayed."""
        self._calls += 1
        if len(self.layouts) < _MOST_GRAPHS:
            self.layouts.add(layout)
        if self.may_be_padded and (place := first_tokens(tensors)) is not None:
            self.lengths.add(tensors[place].shape[1])

    @property
    def wants_padding(self) -> bool:
        return self.may_be_padded and self.padding is None and len(self.lengths) >= _LENGTHS_THAT_VARY

    def is_worth_a_graph(self, signature: Hashable, *, is_padded: bool) -> bool:
        """Counts a call. The more graphs there are, the more often a new shape has to have come."""
        if len(self._sightings) > _MOST_SHAPES_COUNTED:
            self._sightings.clear()
        self._sightings[signature] += 1
        needed = min(_FEWEST_SIGHTINGS + 2 * len(self.graphs), _MOST_SIGHTINGS)
        is_due = self._sightings[signature] >= (
            1 if is_padded and len(self.graphs) < _PADDED_SHAPES_AT_ONCE else needed
        )
        return is_due and (len(self.graphs) < _MOST_GRAPHS or signature in self.graphs)

    @property
    def uses(self) -> list[Used]:
        return self.use.uses

    def surprised(self, used: Used | None) -> None:
        self.graphs.clear()
        if used is None or len(self.uses) >= _MOST_USES:
            self.use.obstacle = "the script runs its backward passes in more ways than graphs can"
        else:
            self.use.add(used)

    def is_rare(self, length: int) -> bool:
        """Whether a padded length has not come early, nor often enough since to repay a capture."""
        return (
            sum(self.padded_calls.values()) > _EARLY_CALLS and self.padded_calls[length] < _CALLS_THAT_REPAY
        )

    def put_off(self, signature: Hashable) -> None:
        """For a shape that could not be captured now."""
        self._sightings[signature] = -50 * _MOST_SIGHTINGS

    # The first calls are studied as the script makes them

    @property
    def is_studied(self) -> bool:
        awaits_backward = not self.use.uses and self._calls_followed < _CALLS_TO_WAIT_FOR_BACKWARD
        return self.is_followed and not awaits_backward

    @property
    def is_waiting(self) -> bool:
        """For a GPU that has seemed busy to be timed again."""
        return time.monotonic() < self._next_timing_at

    def studying(
        self, function: AnyFunction, module: Module, backward_watch: BackwardWatch, patches: Patches
    ) -> AnyFunction:
        """What to call in the function's place. The very first call may be setting things up."""
        if self._calls < 2:
            return function

        def timed(*arguments: Any, **options: Any) -> Any:
            device = torch.get_device_module(self.footprint.device)
            device.synchronize(self.footprint.device)
            began = time.perf_counter()
            result = function(*arguments, **options)
            self.host_s = time.perf_counter() - began
            device.synchronize(self.footprint.device)
            taken_s = time.perf_counter() - began
            is_busy = taken_s > max(_LAG_OF_A_BUSY_GPU * self.host_s, _LONGEST_CALL_TO_TRY_S)
            self._busy_calls = self._busy_calls + 1 if is_busy else 0
            self._next_timing_at = time.monotonic() + (_BETWEEN_BUSY_CALLS_S if is_busy else 0)
            return result

        def followed(*arguments: Any, **options: Any) -> Any:
            first_node = private.next_node_number()
            with self.footprint.following_the_script(module):
                result = function(*arguments, **options)
            patches.run(self._take_the_result, result, first_node, backward_watch)
            return result

        return timed if self.host_s is None or 0 < self._busy_calls < _BUSY_CALLS else followed

    def why_no_gain(self, *, is_asked_for: bool) -> str | None:
        if self._busy_calls >= _BUSY_CALLS and not is_asked_for:
            return "the model already keeps the GPU busy"
        return "its calls are too short to gain" if (self.host_s or 1) < _SHORTEST_CALL_S else None

    def _take_the_result(self, result: object, first_node: int, backward_watch: BackwardWatch) -> None:
        self.is_followed = True
        self._calls_followed += 1
        outputs = flatten(result).tensors
        if any(output.grad_fn for output in outputs):
            self.footprint.add_backward(outputs)
            backward_watch.mark(self.use, outputs, first_node)
        else:
            self._calls_followed = _CALLS_TO_WAIT_FOR_BACKWARD
