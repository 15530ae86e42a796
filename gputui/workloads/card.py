"""The `card` workload: a GPU's arithmetic, its burst and sustained speed, its bandwidth and its links."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from gputui.config.schema import CardParams
from gputui.probe.core.steps.clock import StepClock
from gputui.probe.transport.sender import StepValues
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries
from gputui.protocol.stages import StageName
from gputui.workloads.base import DTYPES, Context

_PRODUCTS_AT_ONCE = 4
_SAMPLED_ROWS = 32
_TRIES = 7
_MAX_ALL_REDUCE_MB = {"nccl": 256, "gloo": 16}
_ALL_REDUCE_TRIES = 5
_ALL_REDUCE_PERIOD = 251
"""The values are small whole numbers, whose sums fp32 holds exactly, in any order."""


class CardTest:
    """The card check. A step is a round of matrix products, each of which is compared with the first."""

    def __init__(self, params: CardParams, context: Context) -> None:
        self._params = params
        self._device = device = context.device
        self._sender = context.sender
        self._has_peers = (context.config.nproc or 1) > 1
        name = "fp32" if device.type == "cpu" else context.usable_dtype("bf16", "fp16")
        context.sender.facts(Facts(dtype=name))
        self._left, self._right = torch.randn(2, params.size, params.size, dtype=DTYPES[name], device=device)
        self._expected = self._left @ self._right
        self._products = [torch.empty_like(self._expected) for _ in range(_PRODUCTS_AT_ONCE)]
        self._tera_ops = 2 * params.size**3 * _PRODUCTS_AT_ONCE / 1e12

    def step(self, clock: StepClock) -> None:
        if clock.steps == 0:
            self._measure_once(clock)
            clock.restart()
        times_s: list[float] = []
        wrong = torch.zeros((), device=self._device)
        deadline = time.perf_counter() + self._params.round_s
        while not times_s or time.perf_counter() < deadline:
            times_s.append(_time_s(clock, self._multiply))
            for product in self._products:
                wrong += (product != self._expected).any()
                # Spoil it, so that a product that is never written cannot pass as the one before.
                product[::_SAMPLED_ROWS].zero_()
        values: StepValues = {
            StepSeries.TFLOPS: self._tera_ops / statistics.mean(times_s),
            StepSeries.PRODUCTS: len(times_s) * _PRODUCTS_AT_ONCE,
        }
        clock.end_step(values, [(StepSeries.WRONG_PRODUCTS, wrong)])

    def _multiply(self) -> None:
        for product in self._products:
            torch.mm(self._left, self._right, out=product)

    def _measure_once(self, clock: StepClock) -> None:
        if self._has_peers:
            self._sender.stage(StageName.MEASURING, "an all-reduce between the ranks")
            self._sender.facts(_measure_all_reduce(self._device, self._params.copy_mb))
        self._sender.stage(StageName.MEASURING, "a burst of products")
        # The best of a few: the first wakes the clocks, and the later ones meet the power cap.
        burst_s = min(_time_s(clock, self._multiply) for _ in range(_TRIES))
        self._sender.facts(Facts(burst_tflops=self._tera_ops / burst_s, product_error=self._error()))
        self._sender.stage(StageName.MEASURING, "memory and the bus")
        source = torch.randint(256, (self._params.copy_mb * 10**6,), dtype=torch.uint8, device=self._device)

        def gb_per_s(target: Tensor, origin: Tensor) -> float:
            times_s = [_time_s(clock, lambda: target.copy_(origin, non_blocking=True)) for _ in range(_TRIES)]
            return len(origin) / 1e9 / statistics.median(times_s)

        # A copy reads each byte and writes it.
        self._sender.facts(Facts(memory_gb_per_s=2 * gb_per_s(torch.empty_like(source), source)))
        if self._device.type in ("cuda", "xpu"):
            host = torch.empty(len(source), dtype=torch.uint8, pin_memory=True)
            self._sender.facts(
                Facts(to_host_gb_per_s=gb_per_s(host, source), to_device_gb_per_s=gb_per_s(source, host))
            )
        if self._has_peers:
            dist.barrier()  # All cards are under load at once, as in a real job.
        self._sender.stage(StageName.RUNNING, "products under sustained load")

    def _error(self) -> float:
        """The largest error of some rows against float64, as a share of what rounding allows."""
        rows = torch.randperm(self._params.size)[:_SAMPLED_ROWS]
        exact = self._left[rows].cpu().double() @ self._right.cpu().double()
        error = (self._expected[rows].cpu().double() - exact).abs()
        unit = max(torch.finfo(self._left.dtype).eps, 1e-5)
        return float((error / (2 * unit * (exact.abs() + exact.std()))).max())


def _time_s(clock: StepClock, work: Callable[[], object]) -> float:
    start = clock.now()
    work()
    return clock.wait_ms(start, clock.now()) / 1000


@torch.inference_mode(False)  # gloo writes the sums on a thread of its own, which is not in that mode.
def _measure_all_reduce(device: torch.device, max_mb: int) -> Facts:
    """Sums a buffer over all ranks several times. Every rank must call it."""
    size_mb, ranks = min(max_mb, _MAX_ALL_REDUCE_MB[dist.get_backend()]), dist.get_world_size()
    pattern = (
        torch.arange(size_mb * 10**6 // 4, device=device, dtype=torch.int32) % _ALL_REDUCE_PERIOD + 1
    ).float()
    expected = pattern * (ranks * (ranks + 1) // 2)
    synchronize = torch.get_device_module(device).synchronize
    times_s, wrong = [], 0
    for _ in range(1 + _ALL_REDUCE_TRIES):
        values = pattern * (dist.get_rank() + 1)
        dist.barrier()
        synchronize()
        started = time.perf_counter()
        dist.all_reduce(values)
        synchronize()
        times_s.append(time.perf_counter() - started)
        wrong += int((values != expected).sum())
    time_s = statistics.median(times_s[1:])  # The first one sets up the connections.
    return Facts(all_reduce_mb=size_mb, all_reduce_ms=1000 * time_s, all_reduce_wrong=wrong)


def build(params: CardParams, context: Context) -> CardTest:
    return CardTest(params, context)
