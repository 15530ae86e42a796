"""The diagnoses of `gputui doctor`: Python, torch, NVML, each GPU and the folder for runs."""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path
from threading import Thread
from typing import Literal

from msgspec import Struct

from gputui.hardware import specs
from gputui.hardware.gpus import find_gpus, installed_gpu
from gputui.interpreter import python_module
from gputui.protocol import resources
from gputui.protocol.series import GpuSeries
from gputui.units import GB, plural, quantity

_TORCH_TIMEOUT_S = 120
_NVML_TIMEOUT_S = 15
_LOW_DISK_GB = 1


class Diagnosis(Struct, frozen=True):
    name: str
    status: Literal["ok", "note", "problem"]
    detail: str


def examine(runs_folder: Path) -> list[Diagnosis]:
    # On a thread, as an NVML call can block for good.
    nvml: Future[list[Diagnosis]] = Future()
    Thread(target=lambda: nvml.set_result(list(_nvml())), daemon=True).start()
    cores, ram_gb = plural(resources.cores(), "core"), resources.ram_bytes() / GB
    machine = f"{platform.system()}, {cores}, {ram_gb:.0f} GB of RAM"
    results = [
        Diagnosis("machine", "ok", machine),
        Diagnosis("python", "ok", f"{platform.python_version()} at {sys.executable}"),
        *_torch(),
    ]
    try:
        results += nvml.result(_NVML_TIMEOUT_S)
    except Exception:  # The class of this time-out differs between Python versions.
        results.append(
            Diagnosis("NVML", "problem", "It does not answer. The driver may be hung; see `dmesg`.")
        )
    return [*results, _transformers(), _store(runs_folder)]


def _torch() -> Iterator[Diagnosis]:
    found = _ask_torch()
    if "torch" in found:
        yield Diagnosis(
            "torch", "ok", found["torch"] + (f", built for CUDA {found['cuda']}" if found["cuda"] else "")
        )
    if "problem" in found:
        yield Diagnosis("device" if "torch" in found else "torch", "problem", found["problem"])
    elif found["kind"] == "cpu":
        yield Diagnosis("device", "note", "There is no GPU, so presets run on the CPU with smaller settings.")
    else:
        capability = f", compute capability {version}" if (version := found.get("compute_capability")) else ""
        yield Diagnosis("device", "ok", f"{found['name']}{capability}; a matrix product matches the CPU's")


def _ask_torch() -> dict[str, str]:
    try:
        done = subprocess.run(
            python_module("gputui.worker.diagnose"),
            capture_output=True,
            timeout=_TORCH_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return {"problem": f"It did not start within {_TORCH_TIMEOUT_S} s. The driver may be hung."}
    try:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError):
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"problem": f"Trying it ended Python with code {done.returncode}. {last}".strip()}


def _nvml() -> Iterator[Diagnosis]:
    gpus = find_gpus()
    if gpus.problem:
        harmless = not gpus.has_library or installed_gpu() is None
        yield Diagnosis(
            "NVML", "note" if harmless else "problem", f"{gpus.problem}. There will be no GPU chart."
        )
        return
    yield Diagnosis("NVML", "ok", f"driver {gpus.driver}, {plural(len(gpus.cards), 'GPU')}")
    for card in gpus.cards:
        info, sample = card.info, card.sample()
        facts = [info.name]
        if info.memory_bytes and (used_bytes := sample.get(GpuSeries.USED_BYTES)) is not None:
            facts.append(f"{used_bytes / GB:.1f} of {quantity(info.memory_bytes / GB, 'GB')} in use")
        if (temperature_c := sample.get(GpuSeries.TEMPERATURE_C)) is not None:
            facts.append(f"{temperature_c:.0f} °C")
        faults = specs.slowdown_reasons(sample.get(GpuSeries.CLOCK_EVENTS))
        if sample.lost:
            faults = ["it has fallen off the bus"]
        yield Diagnosis(f"GPU {info.index}", "problem" if faults else "ok", ", ".join(facts + faults))


def _transformers() -> Diagnosis:
    try:
        return Diagnosis("transformers", "ok", metadata.version("transformers"))
    except metadata.PackageNotFoundError:
        return Diagnosis(
            "transformers", "problem", "Language model presets need it: pip install transformers"
        )


def _store(root: Path) -> Diagnosis:
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return Diagnosis("runs", "problem", f"Cannot write in {root}: {error.strerror}. Set GPUTUI_HOME.")
    free_gb = shutil.disk_usage(root).free / GB
    return Diagnosis("runs", "problem" if free_gb < _LOW_DISK_GB else "ok", f"{root}, {free_gb:.1f} GB free")
