"""How far a job has to go."""

from typing import Annotated

from msgspec import Meta

from gputui.events.base import RankRecord

_Count = Annotated[int, Meta(ge=0, le=2**53)]


class Progress(RankRecord, kw_only=True):
    """What one ProgressSource says of a job's length. It replaces that source's earlier record.

    Steps are counted as in the `steps` records, so without those before a resume.
    """

    by: str
    total_steps: _Count | None = None
    total_epochs: _Count | None = None
    steps_per_epoch: _Count | None = None
    epoch: _Count | None = None
    """The epoch that `epoch_step` lies in, counted from 1."""
    epoch_step: _Count | None = None
    """The first step of that epoch."""
    steps_before: _Count | None = None
    """How far the script's own count of steps is ahead."""
