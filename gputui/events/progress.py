"""How far a job has to go."""

from gputui.events.base import RankRecord


class Progress(RankRecord, kw_only=True):
    """What one source says of a job's length. It replaces that source's earlier record."""

    by: str
    total_steps: int | None = None
    total_epochs: int | None = None
    steps_per_epoch: int | None = None
    epoch: int | None = None
    """The epoch that `epoch_step` lies in, counted from 1."""
    epoch_step: int | None = None
    """The first step of that epoch."""
