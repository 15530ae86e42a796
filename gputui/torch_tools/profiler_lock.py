"""torch allows one profiler at a time, and the script's own always comes first."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gputui.torch_private.profiling import PREPARE_TRACE
from gputui.torch_tools.patching import HookedCall, Patches


class TorchProfiler:
    """Who is using torch's profiler."""

    held_by_script = False
    """Whether the script's profiler is warming up or recording."""
    ours_is_starting = False


def share_with_the_script(patches: Patches, give_way: Callable[[], None]) -> None:
    """Calls `give_way` just before any profiler starts. Whoever uses torch's profiler must ask for this."""

    def starts(call: HookedCall) -> None:
        if not call.instance.enabled:
            return
        if not TorchProfiler.ours_is_starting:
            TorchProfiler.held_by_script = True
        give_way()

    def ends(call: HookedCall) -> None:
        if call.instance.enabled:
            TorchProfiler.held_by_script = False

    TorchProfiler.held_by_script = True  # It stays so if the script's profilers cannot be seen.
    profilers = torch.autograd.profiler
    for profiler, entry in ((profilers.profile, PREPARE_TRACE), (profilers.emit_nvtx, "__enter__")):
        patches.listen(profiler, entry, before=starts)
        patches.listen(profiler, "__exit__", before=ends)
    TorchProfiler.held_by_script = False
