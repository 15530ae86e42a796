"""Where a script's own metrics, and the length of its job, can come from."""

from gputui.protocol.names import Name


class Reporter(Name):
    """What a script gave a metric to. Where several have the same metric, the earliest here counts."""

    PATTERN = "pattern"
    TRAINER = "trainer"
    LIGHTNING = "lightning"
    TENSORBOARD = "tensorboard"
    WANDB = "wandb"
    MLFLOW = "mlflow"
    PATTERN_IN_OUTPUT = "pattern_in_output"
    """The same pattern, in text that no training process printed. Its step is the latest at the time."""
    PRINTED = "printed"
    PRINTED_MEANS = "printed_means"
    """The running means that an evaluation prints in brackets. The last of a step is its result."""
    PRINTED_BATCHES = "printed_batches"
    """What an evaluation shows as it counts its batches: their own values, or running means."""


class ProgressSource(Name):
    """What tells how far a job is. Where several do, the earliest here counts."""

    TRAINER = "trainer"
    LIGHTNING = "lightning"
    LOG = "log"
    PRINTED = "printed"
    """A progress bar or a counter in the output that moves with the steps."""
    SCHEDULER = "scheduler"
    LOADER = "loader"
    CHECKPOINT = "checkpoint"
    """A file that was loaded before the first step."""


EXACT_PROGRESS_SOURCES = (ProgressSource.TRAINER, ProgressSource.LIGHTNING, ProgressSource.LOG)
"""These state the total. From the others it is inferred."""
