"""Stands in for NVML, and replays the readings of a recorded run on a real card.

SCRIPTED_NVML is JSON: `cards` (how many), `readings` (fields to replace in each reading), `pids` (for all
cards, or a list for each), `pid_bytes` (the VRAM of each), and `fail` (a function's name to the name of the
NVML error that it raises, or to "block", "junk" or "missing").
A call that blocks first makes the file nvml-is-blocked in the working folder.
"""

import importlib.machinery
import json
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

_here = Path(__file__).resolve().parent
_real = importlib.machinery.PathFinder.find_spec(
    "pynvml", [p for p in sys.path if Path(p).resolve() != _here]
)
exec(_real.loader.get_code("pynvml"))  # For its constants, structures and errors.

_script = json.loads(os.environ.get("SCRIPTED_NVML", "{}"))


def _recorded(name):
    lines = (_here.parent / "recordings" / name / "events.0.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


_records, _checked = _recorded("qwen-smoke"), _recorded("gpu-check")
_card = next(r for r in _records if r["type"] == "gpu")
_driver = next(r["driver"] for r in _records if r["type"] == "host" and "driver" in r)
_readings = [r | _script.get("readings", {}) for r in _records if r.get("busy_pct", 0) > 95 and "sm_pct" in r]
_check_card = next(r for r in _checked if r["type"] == "gpu")
_health = [r for r in _checked if r.get("processes")][-1]
_pids = _script.get("pids", [0] * _health["processes"])
_now = dict(_readings[0])
_turn = 0


def _utilization(handle):
    global _turn
    _now.update(_readings[_turn % len(_readings)])
    _turn += 1
    return SimpleNamespace(gpu=_now["busy_pct"])


def _processes(handle):
    pids = _pids[handle] if _pids and isinstance(_pids[0], list) else _pids
    return [SimpleNamespace(pid=pid, usedGpuMemory=_script.get("pid_bytes")) for pid in pids]


def _metrics(request):
    names = {2: "sm_pct", 5: "tensor_pct", 10: "dram_pct"}
    for metric in request.metrics[: request.numMetrics]:
        metric.value = _now[names[metric.metricId]]


def _power_field(handle, fields):
    return [SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=round(_now["power_w"] * 1000)))]


_functions = {
    "nvmlInit": lambda: None,
    "nvmlSystemGetDriverVersion": lambda: _driver,
    "nvmlDeviceGetCount": lambda: _script.get("cards", 1),
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetUUID": lambda handle: _card["uuid"] + "-" * handle,
    "nvmlDeviceGetName": lambda handle: _card["name"].encode(),
    "nvmlDeviceGetEnforcedPowerLimit": lambda handle: _card["power_limit_w"] * 1000,
    "nvmlDeviceGetMemoryInfo": lambda handle, version=None: SimpleNamespace(
        total=_card["memory_bytes"], used=_now["used_bytes"]
    ),
    "nvmlDeviceGetUtilizationRates": _utilization,
    "nvmlDeviceGetFieldValues": _power_field,
    "nvmlDeviceGetPowerUsage": lambda handle: round(_now["power_w"] * 1000),
    "nvmlDeviceGetTotalEnergyConsumption": lambda handle: round(_now["energy_j"] * 1000),
    "nvmlDeviceGetTemperatureV": lambda handle, sensor: _now["temperature_c"],
    "nvmlDeviceGetTemperature": lambda handle, sensor: _now["temperature_c"],
    "nvmlDeviceGetClockInfo": lambda handle, clock: _now["clock_mhz"],
    "nvmlDeviceGetCurrentClocksEventReasons": lambda handle: _now["clock_events"],
    "nvmlDeviceGetCurrentClocksThrottleReasons": lambda handle: _now["clock_events"],
    "nvmlDeviceGetMaxPcieLinkWidth": lambda handle: _check_card["pcie_max_width"],
    "nvmlDeviceGetCurrPcieLinkWidth": lambda handle: _health["pcie_width"],
    "nvmlDeviceGetTotalEccErrors": lambda handle, kind, counter: _health["ecc_errors"],
    "nvmlDeviceGetRemappedRows": lambda handle: (_health["remapped_rows"], 0, _health["remap_unfinished"], 0),
    "nvmlDeviceGetComputeRunningProcesses": _processes,
    "nvmlDeviceGetComputeRunningProcesses_v2": lambda handle: None,
    "nvmlGpmQueryDeviceSupport": lambda handle: SimpleNamespace(isSupportedDevice=1),
    "nvmlGpmSampleAlloc": lambda: globals()["c_nvmlGpmSample_t"](),
    "nvmlGpmSampleGet": lambda handle, sample: sample,
    "nvmlGpmMetricsGet": _metrics,
}


def _failing(name, fault):
    """A fault may name one card, as in "GPU_IS_LOST@1"."""
    fault, _, card = fault.partition("@")

    def call(*arguments):
        if card and arguments[0] != int(card):
            return _functions[name](*arguments)
        if fault == "block":
            Path("nvml-is-blocked").touch()
            threading.Event().wait()
        if fault == "junk":
            b"\xf8".decode()
        raise globals()["NVMLError"](globals()[f"NVML_ERROR_{fault}"])

    return call


globals().update(_functions)
for _name, _fault in _script.get("fail", {}).items():
    if _fault == "missing":
        del globals()[_name]
    else:
        globals()[_name] = _failing(_name, _fault)
