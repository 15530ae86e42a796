"""The records that say why a job died, or does not learn."""

from msgspec import field

from gputui.events.base import RankRecord
from gputui.protocol.failures import CauseKind
from gputui.protocol.mistakes import GradientState, MistakeKind, NanPlace, Obstacle


class Failure(RankRecord, kw_only=True):
    kind: CauseKind
    message: str
    step: int | None = None
    stack: str | None = None
    program: int | None = None
    script: int | None = None
    """Like `program`, it is as in an account, and only a script's process has it."""
    in_training: bool = False
    """Whether it is that of a script's process that had trained."""
    hidden_code: int | None = None
    """The process's exit code, if that is all that is known, and the command's own was 0."""
    death: str | None = None
    """The name of its row in gputui.protocol.deaths, if it has one."""
    only_explains: bool = False
    """Whether it was read from the output of a job whose death other records show."""
    rank_is_printed: bool = False
    """Whether it was read from text that names its rank."""


class Shortage(RankRecord, kw_only=True):
    """A card has run out of memory. The script may yet catch the error."""

    split_gb: dict[str, float]
    asked_gb: float


class Origin(RankRecord, kw_only=True):
    """Where the first NaN or inf arose, as `--profile nan` found."""

    step: int
    where: NanPlace
    value: float
    module: str | None = None
    line: str | None = None
    operation: str | None = None


class Mistake(RankRecord, kw_only=True):
    kind: MistakeKind
    line: str | None = None
    subject: str | None = None


class Learning(RankRecord, kw_only=True):
    """What a script's process has seen of its weights so far."""

    process: int
    changed: bool
    unchanged_steps: int = 0
    """In how many steps, from the first on, no weight has changed."""
    gradients: GradientState | None = None
    """The best that any update has had."""
    obstacle: Obstacle | None = None
    zero_rate: bool = False
    only_decays: bool = False
    """Whether there have been 20 updates or more, and every gradient in each was exactly 0."""
    dead_steps: int = 0
    """In its last record: for how many steps at the end every gradient was exactly 0, after some were not."""
    longest_pause: int = 0
    """Then also the longest earlier stretch of such steps that was seen."""
    bad_weight: str | None = None
    bad_by_step: int | None = None
    """The step at which a weight was found to have turned NaN or inf."""


class Checksums(RankRecord, kw_only=True):
    """Checksums of some of a rank's weights as a step starts. Rank 0's first also has their names."""

    step: int
    weights: list[int]
    names: list[str] = field(default_factory=list)
