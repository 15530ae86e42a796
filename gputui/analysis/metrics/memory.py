"""What a run's VRAM is used for. The parts add up to what torch holds."""

from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.events import OomSnapshot, Profile
from gputui.protocol.series import StepSeries

PARTS = ("weights", "gradients", "optimizer", "activations", "cached")


def split_gb(run: RunData) -> dict[str, float] | None:
    """At the moment when it ran out, if it died of that, and otherwise at its peak."""
    failures = sorted(
        (failure for failure in run.failures if failure.kind == "oom"), key=lambda failure: failure.t
    )
    for failure in failures:
        snapshot = run.oom_snapshots.get(failure.rank)
        if snapshot and failure.death != "host_memory":
            return {part: snapshot.split_gb.get(part, 0.0) for part in PARTS}
    return None if failures else split_at(run.lead, None)


def allocated_gb(snapshot: OomSnapshot) -> float:
    return sum(size_gb for part, size_gb in snapshot.split_gb.items() if part != "cached")


def profile(run: RunData) -> Profile | None:
    """The memory profile of the rank that ran out first, or else the lead's."""
    taken = [rank.profiles["memory"] for rank in run.ranks.values() if "memory" in rank.profiles]
    at_oom = [candidate for candidate in taken if candidate.at_oom]
    return min(at_oom, key=lambda candidate: candidate.t) if at_oom else run.lead.profiles.get("memory")


def split_at(rank: Rank, step: int | None) -> dict[str, float] | None:
    """The split of the peak up to a step. Activations are all that it holds beyond what outlasts a step."""
    held = rank.facts.held_gb
    peak_gb, reserved_gb = (
        rank.series[name].at(step) for name in (StepSeries.PEAK_MEM_GB, StepSeries.RESERVED_GB)
    )
    if held is None or peak_gb is None or reserved_gb is None:
        return None
    split = {part: held.get(part, 0.0) for part in PARTS[:3]}
    used_gb = max(peak_gb, sum(split.values()))
    return split | {"activations": used_gb - sum(split.values()), "cached": max(reserved_gb - used_gb, 0)}
