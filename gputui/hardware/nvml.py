"""NVML, read field by field: one that fails is None, and the others go on."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

from gputui import events
from gputui.hardware.gpus import GpuProcess, Gpus
from gputui.protocol.series import GpuSeries

_GPM_METRICS = {GpuSeries.SM_PCT: 2, GpuSeries.TENSOR_PCT: 5, GpuSeries.DRAM_PCT: 10}
_GPM_MIN_INTERVAL_S = 0.1
_POWER_INSTANT = 186
_COUNT_EVERY_S = 0.5
_NO_PROCESS = (0, 2**32 - 1)
"""Beside real ids these stand for no process. Where a driver gives no other, they are all there is."""


def count_cards() -> int:
    """Starts NVML. Raises NVMLError if it cannot."""
    pynvml.nvmlInit()
    return int(pynvml.nvmlDeviceGetCount())


def find_gpus() -> Gpus:
    try:
        cards = [NvmlCard(index) for index in range(count_cards())]
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            return Gpus(problem="NVML not found", has_library=False)
        return Gpus(problem=_explain(error))
    return Gpus(cards, _text(_guarded(pynvml.nvmlSystemGetDriverVersion)))


class NvmlCard:
    def __init__(self, index: int) -> None:
        self._handle = handle = _guarded(lambda: pynvml.nvmlDeviceGetHandleByIndex(index))
        self._activity = _Activity(handle)
        self._counted_at = -_COUNT_EVERY_S
        self.info = events.Gpu(
            t=time.time(),
            index=index,
            uuid=_text(self._ask(pynvml.nvmlDeviceGetUUID)) or f"unknown-{index}",
            name=_text(self._ask(pynvml.nvmlDeviceGetName)) or f"NVIDIA GPU {index}",
            memory_bytes=self._memory("total"),
            power_limit_w=_thousandths(self._ask(pynvml.nvmlDeviceGetEnforcedPowerLimit)),
            pcie_max_width=self._ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth) or None,
        )

    def sample(self, *, health: bool = False, own_pids: set[int] | None = None) -> events.GpuSample:
        now, index = round(time.time(), 4), self.info.index
        if self._handle is None:
            return events.GpuSample(t=now, index=index, lost=True)
        busy_pct = None
        try:
            busy_pct = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                return events.GpuSample(t=now, index=index, lost=True)
        readings: dict[GpuSeries, float | None] = {
            GpuSeries.BUSY_PCT: busy_pct,
            **self._activity.read(),
            GpuSeries.USED_BYTES: self._memory("used"),
            # The plain call gives a one-second average on recent cards.
            GpuSeries.POWER_W: _thousandths(self._ask(_instant_power_mw, pynvml.nvmlDeviceGetPowerUsage)),
            GpuSeries.ENERGY_J: _thousandths(self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)),
            GpuSeries.TEMPERATURE_C: self._ask(
                lambda h: pynvml.nvmlDeviceGetTemperatureV(h, pynvml.NVML_TEMPERATURE_GPU),
                lambda h: pynvml.nvmlDeviceGetTemperature(h, pynvml.NVML_TEMPERATURE_GPU),
            ),
            GpuSeries.CLOCK_MHZ: self._ask(lambda h: pynvml.nvmlDeviceGetClockInfo(h, pynvml.NVML_CLOCK_SM)),
            GpuSeries.CLOCK_EVENTS: self._ask(
                lambda h: pynvml.nvmlDeviceGetCurrentClocksEventReasons(h),
                lambda h: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(h),
            ),
        }
        if health:
            readings |= self._health()
        if own_pids:
            readings |= self._processes(own_pids)
        return events.GpuSample.of(now, index, readings)

    def processes(self) -> list[GpuProcess] | None:
        found = self._ask(
            lambda h: pynvml.nvmlDeviceGetComputeRunningProcesses(h),
            lambda h: pynvml.nvmlDeviceGetComputeRunningProcesses_v2(h),
        )
        if found is None:
            return None
        listed = [
            # Under WSL the driver does not know the memory.
            GpuProcess(
                None if process.pid in _NO_PROCESS else process.pid, getattr(process, "usedGpuMemory", None)
            )
            for process in found
        ]
        return [process for process in listed if process.pid] or listed

    def _processes(self, own_pids: set[int]) -> dict[GpuSeries, float | None]:
        """Counts the card's processes. Their ids are not kept: in a container they are the host's."""
        if time.monotonic() - self._counted_at < _COUNT_EVERY_S:
            return {}
        self._counted_at = time.monotonic()
        if (found := self.processes()) is None:
            return {}
        own_bytes = [process.used_bytes for process in found if process.pid in own_pids]
        return {
            GpuSeries.PROCESSES: len(found),
            GpuSeries.OWN_PROCESSES: len(own_bytes),
            GpuSeries.OWN_BYTES: sum(filter(None, own_bytes)) or None,
        }

    def _health(self) -> dict[GpuSeries, float | None]:
        uncorrected, since_load = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        rows = self._ask(lambda h: pynvml.nvmlDeviceGetRemappedRows(h))
        return {
            GpuSeries.PCIE_WIDTH: self._ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth) or None,
            GpuSeries.ECC_ERRORS: self._ask(
                lambda h: pynvml.nvmlDeviceGetTotalEccErrors(h, uncorrected, since_load)
            ),
            GpuSeries.REMAPPED_ROWS: None if rows is None else rows[0] + rows[1],
            GpuSeries.REMAP_UNFINISHED: None if rows is None else bool(rows[2] or rows[3]),
        }

    def _memory(self, field: str) -> int | None:
        # Version 1 counts the driver's reserve as used.
        info = self._ask(
            lambda h: pynvml.nvmlDeviceGetMemoryInfo(h, pynvml.nvmlMemory_v2), pynvml.nvmlDeviceGetMemoryInfo
        )
        return None if info is None else int(getattr(info, field))

    def _ask(self, *calls: Callable[[Any], Any]) -> Any:
        """The first answer of several calls. Give the newest first: the binding or the driver may be old."""
        if self._handle is not None:
            for call in calls:
                if (answer := _guarded(call, self._handle)) is not None:
                    return answer
        return None


class _Activity:
    """SM, tensor and DRAM activity between two readings, on Hopper and later."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        supported = handle is not None and _guarded(
            lambda: pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice
        )
        self._samples: Any = (
            _guarded(lambda: [pynvml.nvmlGpmSampleAlloc() for _ in range(2)]) if supported else None
        )
        self._taken: float | None = None

    def read(self) -> dict[GpuSeries, float]:
        # NVML asks for more than 100 ms between the two samples.
        if not self._samples or (self._taken and time.monotonic() - self._taken < _GPM_MIN_INTERVAL_S):
            return {}
        return _guarded(self._read) or {}

    def _read(self) -> dict[GpuSeries, float]:
        self._samples.reverse()
        before = self._taken
        self._taken = None
        pynvml.nvmlGpmSampleGet(self._handle, self._samples[1])
        self._taken = time.monotonic()
        if before is None:
            return {}
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        request.numMetrics = len(_GPM_METRICS)
        request.sample1, request.sample2 = self._samples
        for slot, metric in enumerate(_GPM_METRICS.values()):
            request.metrics[slot].metricId = metric
        pynvml.nvmlGpmMetricsGet(request)
        answers = zip(_GPM_METRICS, request.metrics, strict=False)
        return {
            name: round(metric.value, 2)
            for name, metric in answers
            if metric.nvmlReturn == 0 and 0 <= metric.value < 101
        }


def _instant_power_mw(handle: Any) -> int | None:
    field = pynvml.nvmlDeviceGetFieldValues(handle, [_POWER_INSTANT])[0]
    return None if field.nvmlReturn else int(field.value.uiVal)


def _guarded(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except (pynvml.NVMLError, AttributeError, UnicodeDecodeError):
        # An old binding lacks the function; on WSL a name can be junk.
        return None


def _text(value: str | bytes | None) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _thousandths(value: int | None) -> float | None:
    return None if value is None else value / 1000


def _explain(error: pynvml.NVMLError) -> str:
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return "The NVIDIA driver and its library differ in version; a reboot usually mends that"
    if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        return "The NVIDIA driver is not loaded"
    return f"NVML failed to start: {error}"
