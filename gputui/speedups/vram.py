"""How much of a device's memory the speed-ups may take. On a CPU that is the job's RAM."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from gputui.capture.graphs import GraphPool
from gputui.protocol import resources
from gputui.torch_tools.own_work import own_work

_SHARE_FOR_GRAPHS = 0.7
"""Of what the script itself has never needed."""
_FRAGMENTATION = 1.25
_LOOKS_AT_A_NEW_SIZE = 12
"""Asking the allocator takes as long as a small model's call."""
_REPLAYS_UNTIL_SETTLED = 50
_WORTH_RETURNING_BYTES = 2_000_000_000


def allocated_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


class Vram:
    """The graphs' memory cannot be lent to anything else, so they leave room for the script's plain calls."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pools: weakref.WeakSet[GraphPool] = weakref.WeakSet()
        self._releases: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._resting_bytes = self._peak_bytes = 0
        """What the script holds between its calls, and the most that it has held with no speed-up."""
        self._input_size = 1
        """The size of the largest input that it had until then."""
        self._expected_peak_bytes = 0.0
        self._largest_input = self._looks_left = self._replays_to_wait = 0

    def note_a_plain_call(self, input_size: int) -> None:
        """Call it before one. The graphs are given up if this is so large that it may need their memory."""
        if input_size > self._largest_input:
            self._largest_input, self._looks_left = input_size, _LOOKS_AT_A_NEW_SIZE
        if not self._looks_left:
            return
        self._looks_left -= 1
        if not own_work.count:
            self._resting_bytes, self._peak_bytes = allocated_bytes(self._device), self._highest_bytes()
            self._input_size = max(self._input_size, input_size)
        expected_bytes = self._resting_bytes + self.plain_call_bytes(input_size)
        if expected_bytes > self._expected_peak_bytes:
            self._expected_peak_bytes = expected_bytes
            if self._graph_bytes() and expected_bytes + self._graph_bytes() > self._capacity_bytes():
                self.release_graphs()

    def plain_call_bytes(self, input_size: int) -> float:
        """The most that a plain call and its backward pass may add. Attention grows with the square."""
        growth = max(input_size / self._input_size, 1) ** 2
        return _FRAGMENTATION * max(self._peak_bytes - self._resting_bytes, 0) * growth

    def spare_bytes(self) -> float:
        return self._capacity_bytes() - allocated_bytes(self._device) - self._graph_bytes()

    def has_room_for_graphs(self, more_bytes: float) -> bool:
        needed_bytes = min(self._expected_peak_bytes, _FRAGMENTATION * self._highest_bytes())
        return self._graph_bytes() + more_bytes <= _SHARE_FOR_GRAPHS * (self._capacity_bytes() - needed_bytes)

    def new_pool(self, release: Callable[[], None]) -> GraphPool:
        """`release` is a method that drops its graphs."""
        pool = GraphPool(self._device)
        self._pools.add(pool)
        self._releases = [known for known in self._releases if known() not in (None, release)]
        self._releases.append(weakref.WeakMethod(release))
        return pool

    def prepare_a_capture(self) -> None:
        """A capture cannot take the blocks that the allocator keeps for plain calls, nor free them."""
        if self._device.type == "cuda":
            self._replays_to_wait = _REPLAYS_UNTIL_SETTLED
            if torch.cuda.mem_get_info(self._device)[0] < 2 * self._cached_bytes():
                self._return_the_cache()

    def note_a_replay(self) -> None:
        """Once the captures seem over, what their checks have left in the allocator goes back to the card."""
        if self._replays_to_wait:
            self._replays_to_wait -= 1
            if not self._replays_to_wait and self._cached_bytes() > _WORTH_RETURNING_BYTES:
                self._return_the_cache()

    def _cached_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._device) - allocated_bytes(self._device) - self._graph_bytes()

    def _return_the_cache(self) -> None:
        with own_work.extra_pass():
            torch.cuda.empty_cache()

    def release_graphs(self) -> None:
        for reference in self._releases:
            if release := reference():
                release()

    def _graph_bytes(self) -> int:
        return sum(pool.size_bytes for pool in self._pools)

    def _highest_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else 0

    def _capacity_bytes(self) -> float:
        """What this process could have in all, beside the others on its card."""
        if self._device.type != "cuda":
            return resources.spare_ram_bytes()
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        allowed_bytes = torch.cuda.get_per_process_memory_fraction(self._device) * total_bytes
        return min(free_bytes + torch.cuda.memory_reserved(self._device), allowed_bytes)
