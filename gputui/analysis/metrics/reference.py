"""A preset's speed, held against the figure that gputui ships for its card."""

from typing import NamedTuple

from gputui.data.run import RunData
from gputui.hardware.references import PresetWork, Reference, reference_for

_PARAMS_THAT_LEAVE_SPEED_ALONE = ("seed", "weights")


class AgainstReference(NamedTuple):
    reference: Reference
    speed_pct: float


def work_of(run: RunData) -> PresetWork | None:
    """What the run did, as a key for the references. None unless it is a preset on one kind of card."""
    config, device = run.config, run.lead.device
    if not (device and config.workload and config.steps and config.has_built_in_workload):
        return None
    names = {rank.device.name for rank in run.ranks.values() if rank.device}
    if len(names) > 1 or config.nnodes > 1 or config.profile.kind or run.lead.profiles:
        return None
    return PresetWork(
        card=device.name,
        workload=config.workload,
        steps=config.steps,
        params={
            key: value for key, value in config.params.items() if key not in _PARAMS_THAT_LEAVE_SPEED_ALONE
        },
        nproc=config.nproc,
        backend=run.lead.facts.backend,
        revision=run.lead.facts.workload_revision or 1,
    )


def against_reference(run: RunData, step_ms: float | None, tflops: float | None) -> AgainstReference | None:
    """The run's speed as a share of its reference. None until all steps have run."""
    work = work_of(run) if run.lead.steps == run.exact_steps else None
    reference = reference_for(work) if work else None
    if reference and reference.tflops and tflops:
        return AgainstReference(reference, 100 * tflops / reference.tflops)
    if reference and reference.step_ms and step_ms:
        return AgainstReference(reference, 100 * reference.step_ms / step_ms)
    return None
