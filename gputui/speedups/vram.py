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
        self._largest_input = 1
        self._measured: tuple[int, int] | None = None
        """The most that a plain step has added to what the script holds, and its largest input until then."""
        self._replays_to_wait = 0

    @property
    def has_graphs(self) -> bool:
        return bool(self._pools)

    def model_met(self) -> None:
        self._measured = None

    def note_a_call(self, input_size: int) -> None:
        """Call it before one. The graphs are given up if this is so large that it may need their memory."""
        if input_size > self._largest_input:
            if self.has_graphs and self.plain_call_bytes(input_size) > self.spare_bytes():
                self.release_graphs()
            self._largest_input = input_size

    def plain_call_bytes(self, input_size: int) -> float:
        """The most that a plain call and its backward pass may add. Attention grows with the square.

        Ask first before any pass without checkpointing, and before any capture, as they raise the peak.
        """
        if self._measured is None:
            self._measured = self._highest_bytes() - allocated_bytes(self._device), self._largest_input
        added_bytes, known_size = self._measured
        return _FRAGMENTATION * added_bytes * max(input_size / known_size, 1) ** 2

    def spare_bytes(self) -> float:
        return self._capacity_bytes() - allocated_bytes(self._device) - self._graph_bytes()

    def room_for_graphs_bytes(self) -> float:
        """How much more they may take."""
        plain_bytes = allocated_bytes(self._device) + self.plain_call_bytes(self._largest_input)
        needed_bytes = min(plain_bytes, _FRAGMENTATION * self._highest_bytes())
        return _SHARE_FOR_GRAPHS * (self._capacity_bytes() - needed_bytes) - self._graph_bytes()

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
