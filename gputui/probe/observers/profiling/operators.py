"""torch.profiler: operators, kernels, and what the device did with a step's time.

With gloo, it may print a few harmless warnings about synchronizing calls.
"""

from __future__ import annotations

import csv
import time
import warnings
from typing import Any

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.autograd.profiler_util import FunctionEventAvg
from torch.profiler import ProfilerActivity

from gputui.probe.observers.profiling import timeline
from gputui.probe.observers.profiling.attribution import Attribution
from gputui.probe.observers.profiling.module_ranges import PREFIX, ModuleRanges
from gputui.probe.observers.profiling.tool import Unavailable
from gputui.probe.observers.profiling.torch_tool import TorchProfilerTool
from gputui.protocol.requests import ProfileOptions
from gputui.protocol.spreadsheets import not_a_formula
from gputui.torch_tools.process import rank_and_size
from gputui.torch_tools.syncs import Syncs

_MOST_ROWS = 200
"""How many operators, and how many kernels, the record holds. The CSV has them all."""
_MOST_NAME_CHARS = 200
_MOST_MODULES = 2_000


class Operators(TorchProfilerTool):
    kind = "torch"

    def __init__(self, device: torch.device | None, options: ProfileOptions) -> None:
        super().__init__(device, options)
        activity = getattr(ProfilerActivity, device.type.upper(), None) if device is not None else None
        if device is None or activity is None:
            raise Unavailable("torch.profiler does not know this device, or the steps are not torch's")
        self._on_cpu = device.type == "cpu"
        self._synchronize = torch.get_device_module(device).synchronize
        self._profile = torch.profiler.profile(activities={ProfilerActivity.CPU, activity})
        self._syncs = Syncs()
        self._modules = ModuleRanges()
        self._started_at: float | None = None

    def prepare(self) -> None:
        with self._taking_torchs_profiler(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._profile.prepare_trace()
        self._modules.prepare()

    def record(self, step: int) -> None:
        self._synchronize()
        self._profile.start_trace()
        self._modules.start()
        if self._on_cuda:
            self._syncs.start()
        self._started_at = time.perf_counter()

    def stop(self) -> None:
        self._syncs.stop()
        self._modules.stop()
        if self.holds_torchs_profiler:
            self.holds_torchs_profiler = False
            if self._started_at is None:
                self._profile.start_trace()
            self._profile.stop_trace()

    def after_fork(self) -> None:
        self._modules.stop()
        super().after_fork()

    def finish(self, first_step: int, steps: int) -> dict[str, Any]:
        self._synchronize()
        wall_us = 1e6 * (time.perf_counter() - (self._started_at or 0))
        self.stop()
        rank, world_size = rank_and_size()
        stem = f"torch-step{first_step}-rank{rank}"
        self._profile.export_chrome_trace(self._path(f"{stem}.json"))
        averages = [average for average in self._profile.key_averages() if not average.key.startswith(PREFIX)]
        rows = [_row(average, steps) for average in averages if not _mirrors(average)]
        rows.sort(key=lambda row: (-row["self_device_ms"], -row["self_cpu_ms"]))
        strategy = _strategy(rows, world_size)
        with open(self._path(f"{stem}.csv"), "w", newline="", encoding="utf-8") as file:
            where = {"rank": rank, "world_size": world_size, "strategy": strategy}
            writer = csv.DictWriter(file, [*(rows[0] if rows else ["name"]), *where])
            writer.writeheader()
            writer.writerows({**row, "name": not_a_formula(row["name"]), **where} for row in rows)
        kept = [row for row in rows if row["kernel"]][:_MOST_ROWS]
        kept += sorted((row for row in rows if not row["kernel"]), key=_weight)[-_MOST_ROWS:]
        split_us = timeline.split(self._profile.events(), wall_us, on_cpu=self._on_cpu)
        shares = Attribution(self._profile.events(), on_cpu=self._on_cpu)
        return {
            "split_ms": {part: _ms(us, steps) for part, us in split_us.items()},
            "operators": [
                {**row, "name": row["name"][:_MOST_NAME_CHARS], "kind": shares.main_kind(row["name"])}
                for row in kept
            ],
            "kinds_ms": {kind.value: _ms(us, steps) for kind, us in shares.kinds_us().items()},
            "modules": self._module_rows(shares, steps),
            "syncs": {line: count / steps for line, count in self._syncs.lines.most_common(20)},
            "strategy": strategy,
            "files": [f"{stem}.csv", f"{stem}.json"],
        }

    def _module_rows(self, shares: Attribution, steps: int) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "type": self._modules.classes.get(name, ""),
                "forward_ms": _ms(shares.forward_us[name], steps),
                "backward_ms": _ms(shares.backward_us[name], steps),
            }
            for name, _ in (shares.forward_us + shares.backward_us).most_common(_MOST_MODULES)
        ]


def _ms(us: float, steps: int) -> float:
    return round(us / 1000 / steps, 4)


def _mirrors(average: FunctionEventAvg) -> bool:
    """Whether a row is an annotation's copy on the device, which would count its kernels a second time."""
    return average.device_type != DeviceType.CPU and bool(average.is_user_annotation)


def _row(average: FunctionEventAvg, steps: int) -> dict[str, Any]:
    times_us = {
        "self_cpu_ms": average.self_cpu_time_total,
        "cpu_ms": average.cpu_time_total,
        "self_device_ms": average.self_device_time_total,
        "device_ms": average.device_time_total,
    }
    row: dict[str, Any] = {"name": average.key, "kernel": average.device_type != DeviceType.CPU}
    row["calls"] = round(average.count / steps, 2)
    return row | {name: round(us / 1000 / steps, 5) for name, us in times_us.items()}


def _weight(row: dict[str, Any]) -> float:
    return float(row["self_cpu_ms"] + row["self_device_ms"])


def _strategy(rows: list[dict[str, Any]], world_size: int) -> str:
    names = " ".join(row["name"] for row in rows)
    if "FSDP" in names or "FullyShardedDataParallel" in names:
        return "fsdp"
    return "ddp" if "DistributedDataParallel" in names else "single" if world_size == 1 else "other"
