"""Finding the lines at which the host waits for a CUDA device."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any

import torch

from gputui.protocol import frames

_WARNING = "called a synchronizing"


class Syncs:
    def __init__(self) -> None:
        self.lines: Counter[str] = Counter()
        self.direct_lines: Counter[str] = Counter()
        """Those of them that wait themselves, and not somewhere inside a library."""
        self._show: Any = None
        self._filter: Any = None
        self._nested = False

    def start(self) -> None:
        """Starts counting, unless the script has turned torch's sync warnings on itself."""
        self._nested = isinstance(getattr(warnings.showwarning, "__self__", None), Syncs)
        if torch.cuda.get_sync_debug_mode() and not self._nested:
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.set_sync_debug_mode("warn")
        warnings.filterwarnings("always", _WARNING)
        self._show, self._filter = warnings.showwarning, warnings.filters[0]
        warnings.showwarning = self._on_warning

    def stop(self) -> None:
        if self._show is None:
            return
        warnings.showwarning, self._show = self._show, None
        if self._nested:
            return
        torch.cuda.set_sync_debug_mode("default")
        with suppress(ValueError):
            warnings.filters.remove(self._filter)  # type: ignore[attr-defined]

    def _on_warning(
        self, message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
    ) -> None:
        if _WARNING not in str(message):
            self._show(message, category, filename, lineno, file, line)
        elif not frames.is_probes(filename):
            inside_out = traceback.walk_stack(sys._getframe())
            stack = [frames.Frame(frame.f_code.co_filename, number) for frame, number in inside_out]
            place = frames.innermost_users(reversed(stack)) or frames.Frame(filename, lineno)
            self.lines[f"{place.file}:{place.line}"] += 1
            if place.file == filename and frames.innermost_users([place]):
                self.direct_lines[f"{place.file}:{place.line}"] += 1
