"""How many trials of a command the machine can hold at once."""

import re

from gputui.analysis.tuning.measurement import Measurement
from gputui.analysis.verdict import Verdict
from gputui.data.run import RunData
from gputui.protocol import resources
from gputui.protocol.series import GpuSeries, StepSeries
from gputui.units import GB

_MOST = 8
_SHARE_OF_RAM, _SHARE_OF_VRAM = 0.6, 0.9
_GROWTH = 1.25
"""A trial with speed-ups may take so much more memory than the baseline."""
_COMPILER_RAM_GB, _CONTEXT_VRAM_GB = 1.5, 1.5
_BATCHES_IN_FLIGHT = 64
"""Those of 16 workers, in shared memory and once more in pinned memory."""
_FROM_COMPANY = re.compile(
    r"memory|alloc|signal|SIG[A-Z]|killed|in use|lock|busy|unavailable|no space|CUDNN_STATUS|CUBLAS_STATUS",
    re.I,
)


def width_for(run: RunData, verdict: Verdict, baseline: Measurement) -> int:
    """By the baseline's trial. Ranks would fight over a port, and another job over the card."""
    device, shared = run.lead.device, any(one.kind == "shared_gpu" for one in verdict.findings)
    if device is None or device.kind not in ("cpu", "cuda") or shared or run.world_size > 1:
        return 1
    if len(run.used_cards) > 1 or re.search(
        r"torchrun|torch\.distributed", " ".join(run.config.command or [])
    ):
        return 1
    batch_gb = sum(loader.batch_bytes for loader in baseline.loaders) / GB
    ram_gb = _GROWTH * (verdict.metrics.peak_ram_gb or 4) + _COMPILER_RAM_GB + _BATCHES_IN_FLIGHT * batch_gb
    limits = [_MOST, resources.cores(), _SHARE_OF_RAM * resources.spare_ram_bytes() / GB / ram_gb]
    if batch_gb:
        limits.append(resources.spare_shared_memory_bytes() / GB / (_BATCHES_IN_FLIGHT * batch_gb))
    if device.kind == "cuda":
        held_gb = float(run.lead.series[StepSeries.RESERVED_GB].y.max(initial=0))
        used = [float(card.series[GpuSeries.USED_BYTES].y.max(initial=0)) / GB for card in run.used_cards]
        others_gb = max(max(used, default=0) - held_gb - _CONTEXT_VRAM_GB, 0)
        free_gb = (device.memory_bytes or 0) / GB - others_gb
        limits.append(_SHARE_OF_VRAM * free_gb / (_GROWTH * held_gb + _CONTEXT_VRAM_GB))
    return max(int(min(limits)), 1)


def may_come_from_company(trial: Measurement) -> bool:
    """Whether a trial that failed beside others might not have alone."""
    return trial.failure is not None and (not trial.changes or bool(_FROM_COMPANY.search(trial.failure)))
