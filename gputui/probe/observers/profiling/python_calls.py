"""pyinstrument: where Python spends a step."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gputui.probe.observers.profiling.tool import SCRIPTS_OWN, Tool, Unavailable
from gputui.protocol import frames
from gputui.protocol.requests import ProfileOptions
from gputui.torch_private.without_torch import MODULE_CALL_SUFFIX

if TYPE_CHECKING:
    import torch

_MOST_CALLS = 600


class PythonCalls(Tool):
    kind = "python"
    shortest_s = 1.0
    """The least time to record. With a sample each millisecond, a few short steps would tell nothing."""

    def __init__(self, device: torch.device | None, options: ProfileOptions) -> None:
        super().__init__(device, options)
        try:
            from pyinstrument import Profiler
        except ImportError:
            raise Unavailable(f"it needs `{sys.executable} -m pip install pyinstrument`") from None
        self._profiler = Profiler(async_mode="disabled")

    def record(self, step: int) -> None:
        if sys.getprofile() is not None:
            raise Unavailable(SCRIPTS_OWN)
        self._profiler.start(target_description=f"Steps from {step}")

    def stop(self) -> None:
        if self._profiler.is_running:
            self._profiler.stop()

    def after_fork(self) -> None:
        if self._profiler.is_running:
            sys.setprofile(None)

    def finish(self, first_step: int, steps: int) -> dict[str, Any]:
        from pyinstrument.renderers import JSONRenderer

        self.stop()
        pages = {
            f"python-step{first_step}.html": self._profiler.output_html(),
            f"python-step{first_step}.txt": self._profiler.output_text(unicode=True),
        }
        for name, page in pages.items():
            Path(self._path(name)).write_text(page, encoding="utf-8")
        root = json.loads(self._profiler.output(JSONRenderer()))["root_frame"]
        calls = list(_flattened(root, 0, steps)) if root else []
        return {"calls": calls[:_MOST_CALLS], "files": list(pages)}


def _flattened(frame: dict[str, Any], depth: int, steps: int) -> Iterator[dict[str, Any]]:
    """The call tree as a list, without the frames that only pass a call on, such as the probe's wrappers."""
    file = frame.get("file_path") or ""
    passes_on = (
        frames.is_probes(file) or frame["function"].endswith(MODULE_CALL_SUFFIX) or file.startswith("<f")
    )
    shown = not (passes_on and frame["children"])
    if shown:
        yield {
            "depth": depth,
            "name": frame["function"],
            "where": f"{frame['file_path_short']}:{frame['line_no']}" if frame.get("line_no") else "",
            "ms": round(1000 * frame["time"] / steps, 4),
            "own": bool(file) and frames.is_users(file),
        }
    for child in frame["children"]:
        yield from _flattened(child, depth + 1 if shown else depth, steps)
