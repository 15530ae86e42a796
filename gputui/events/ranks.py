"""The records that a training process sends about its steps and itself."""

import math
from typing import TYPE_CHECKING, Annotated, get_type_hints

from msgspec import Meta

from gputui.events.base import MOST_RANKS, RankRecord, with_optional_fields
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries

if TYPE_CHECKING:
    _FactFields = RankRecord
else:
    _FactFields = with_optional_fields(RankRecord, get_type_hints(Facts))


class Stage(RankRecord, kw_only=True):
    """What the workload is busy with. The name is a StageName, unless a later version wrote it."""

    name: str
    detail: str = ""
    done_bytes: int | None = None
    total_bytes: int | None = None


class Device(RankRecord, kw_only=True):
    """The device that a rank took, and the software around it."""

    kind: str
    name: str
    uuid: str | None = None
    compute_capability: Annotated[str, Meta(pattern=r"^\d+\.\d+$")] | None = None
    memory_bytes: int | None = None
    torch: str | None = None
    cuda: str | None = None
    python: str | None = None
    world_size: Annotated[int, Meta(ge=1, le=MOST_RANKS)] = 1
    host: str | None = None


class FactsRecord(_FactFields, tag="facts", kw_only=True):
    """Some of a rank's Facts."""

    def added_to(self, facts: Facts) -> Facts:
        values = {name: getattr(self, name) for name in Facts._fields}
        return facts._replace(**{name: value for name, value in values.items() if value is not None})


class Notice(RankRecord, kw_only=True):
    """Something the user must know to read the result, such as a fallback."""

    topic: str
    """A Topic, unless a later version wrote it."""
    text: str


class Steps(RankRecord, kw_only=True):
    """Some steps, as columns. A step may come again with series that were not ready the first time."""

    step: list[Annotated[int, Meta(ge=1, le=2**53)]]
    series: dict[str, list[float | None]]
    from_log: bool = False
    """Whether they were read from printed text. Steps that the probe saw replace such steps."""

    @property
    def come_from_the_probe(self) -> bool:
        """Whether the record shows that the probe sees the steps. A loss whose update never came does not."""
        is_timed = StepSeries.TIME in self.series or StepSeries.STEP_MS in self.series
        return not self.from_log and (is_timed or StepSeries.UNFINISHED_LOSS not in self.series)

    def __post_init__(self) -> None:
        if any(len(column) != len(self.step) for column in self.series.values()):
            raise ValueError("a column's length differs from the number of steps")
        if not math.isfinite(sum(filter(None, self.series.get(StepSeries.TIME, ())))):
            raise ValueError("a step's time is not finite")


class NonFinite(RankRecord, kw_only=True):
    """A process's first loss that is NaN or inf. It is sent at once, whether or not a column holds it."""

    step: int
    name: str
    value: float
    aside: bool = False
    """Whether the process is one whose steps are not recorded, as another sends steps under its rank."""


class Account(RankRecord, kw_only=True):
    """A script's process says that it has sent everything, and what it could not see.

    For a process that ends without saying so, the recorder writes one that is not `complete`.
    """

    process: int
    began: float
    """The Unix time of its first sign of training."""
    complete: bool
    attempt: int = 0
    """How often torchrun had restarted the job."""
    program: int | None = None
    """A checksum of its arguments."""
    script: int | None = None
    """A checksum of its script's name."""
    nan_weights: bool = False
    passes: int = 0
    updates: int = 0
    unread_passes: int = 0
    blind_updates: int = 0


class Stack(RankRecord, kw_only=True):
    """Where a rank's main thread was when the recorder asked."""

    text: str
