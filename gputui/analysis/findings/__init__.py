"""Findings: why a run is slower or less safe than it could be. They never change its status.

A false alarm costs more trust than a finding that is missed, so each asks for a large and lasting effect.
"""

from gputui.analysis.findings import learning, machine, memory, pace, waiting
from gputui.runs.run import Run
from gputui.runs.verdict import Finding, Metrics

_KINDS = (
    *(memory.memory_growth, memory.near_oom, machine.throttled, machine.shared_gpu, machine.straggler),
    *(waiting.input_bound, waiting.host_sync, waiting.launch_bound, machine.fp32_matmul),
    *(pace.slowing_down, pace.step_spikes, learning.loss_spike, learning.vanishing_updates),
)
_EXPLAINS = {
    "input_bound": ("launch_bound", "step_spikes", "host_sync"),
    "straggler": ("launch_bound",),
    "host_sync": ("launch_bound",),
    "shared_gpu": ("launch_bound",),
}
"""A cause hides its symptoms."""


def find(run: Run, metrics: Metrics) -> list[Finding]:
    found = [finding for kind in _KINDS if (finding := kind(run, metrics))]
    explained = {symptom for finding in found for symptom in _EXPLAINS.get(finding.kind, ())}
    return [finding for finding in found if finding.kind not in explained]
