"""What `gputui doctor` finds."""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from importlib import metadata
from threading import Thread
from typing import Any, Literal

from msgspec import Struct

from gputui.analysis import clock_events
from gputui.config import machine
from gputui.recorder.launch import python_module
from gputui.recorder.nvml import Nvml
from gputui.runs import store
from gputui.units import GB, plural, quantity

_TORCH_PATIENCE_S = 120
_NVML_PATIENCE_S = 15
_LOW_DISK_GB = 1


class Result(Struct, frozen=True):
    name: str
    status: Literal["ok", "note", "problem"]
    detail: str


def examine() -> list[Result]:
    # On a thread, as an NVML call can block for good.
    nvml: Future[list[Result]] = Future()
    Thread(target=lambda: nvml.set_result(list(_nvml())), daemon=True).start()
    host = f"{platform.system()}, {plural(machine.cores(), 'core')}, {machine.ram_bytes() / GB:.0f} GB of RAM"
    results = [
        Result("machine", "ok", host),
        Result("python", "ok", f"{platform.python_version()} at {sys.executable}"),
        *_torch(),
    ]
    try:
        results += nvml.result(_NVML_PATIENCE_S)
    except Exception:  # The class of this time-out differs between Python versions.
        results.append(Result("NVML", "problem", "It does not answer. The driver may be hung; see `dmesg`."))
    return [*results, _transformers(), _store()]


def _torch() -> Iterator[Result]:
    found = _ask_torch()
    if "torch" in found:
        yield Result(
            "torch", "ok", found["torch"] + (f", built for CUDA {found['cuda']}" if found["cuda"] else "")
        )
    if "problem" in found:
        yield Result("device" if "torch" in found else "torch", "problem", found["problem"])
    elif found["kind"] == "cpu":
        yield Result("device", "note", "There is no GPU, so presets run on the CPU with smaller settings.")
    else:
        capability = f", compute capability {c}" if (c := found.get("compute_capability")) else ""
        yield Result("device", "ok", f"{found['name']}{capability}; a matrix product matches the CPU's")


def _ask_torch() -> dict[str, Any]:
    try:
        done = subprocess.run(
            python_module("gputui.worker.diagnose"),
            capture_output=True,
            timeout=_TORCH_PATIENCE_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return {"problem": f"It did not start within {_TORCH_PATIENCE_S} s. The driver may be hung."}
    try:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError):
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"problem": f"Trying it ended Python with code {done.returncode}. {last}".strip()}


def _nvml() -> Iterator[Result]:
    nvml = Nvml()
    if nvml.problem:
        harmless = nvml.problem == "NVML not found" or machine.installed_gpu() is None
        yield Result(
            "NVML", "note" if harmless else "problem", f"{nvml.problem}. There will be no GPU chart."
        )
        return
    yield Result("NVML", "ok", f"driver {nvml.driver}, {plural(len(nvml.cards), 'GPU')}")
    for card in nvml.cards:
        info, sample = card.info, card.sample()
        facts = [info.name]
        if info.memory_bytes and sample.used_bytes is not None:
            facts.append(f"{sample.used_bytes / GB:.1f} of {quantity(info.memory_bytes / GB, 'GB')} in use")
        if sample.temperature_c is not None:
            facts.append(f"{sample.temperature_c:.0f} °C")
        faults = ["it has fallen off the bus"] if sample.lost else clock_events.reasons(sample.clock_events)
        yield Result(f"GPU {info.index}", "problem" if faults else "ok", ", ".join(facts + faults))


def _transformers() -> Result:
    try:
        return Result("transformers", "ok", metadata.version("transformers"))
    except metadata.PackageNotFoundError:
        return Result("transformers", "problem", "Language model presets need it: pip install transformers")


def _store() -> Result:
    root = store.root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return Result("runs", "problem", f"Cannot write in {root}: {error.strerror}. Set GPUTUI_HOME.")
    free_gb = shutil.disk_usage(root).free / GB
    return Result("runs", "problem" if free_gb < _LOW_DISK_GB else "ok", f"{root}, {free_gb:.1f} GB free")
