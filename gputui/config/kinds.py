"""The kinds of run, and what is true of each. Other code asks for a trait, and never which kind it has.

Three tables have a row for each kind too: the checks, the headlines and the main panels.
"""

from typing import Literal, NamedTuple

from gputui.protocol.series import Source, StepSeries

Kind = Literal["training", "inference", "card", "command", "log", "attached"]


class Traits(NamedTuple):
    source: Source
    """The code that sends its steps, unless they are read from printed text."""
    pass_conditions: tuple[str, ...]
    """What a PASS means, whatever limits are set."""
    has_worker: bool = True
    """Whether gputui's own worker runs it. That runs exactly `steps` steps and says which device it took."""
    has_own_exit_code: bool = False
    """Whether the user's program decides how it ends. Its exit code is passed on; its helpers may fail."""
    runs_here: bool = True
    """Whether gputui starts it on this machine, so that it can be profiled and started again."""
    is_attached: bool = False
    """Whether it is a process that gputui only looks at. It is sampled, and never signalled."""
    has_engines: bool = False
    """Whether gputui owns a training loop, which it can capture, compile and spread over nodes."""
    takes_ranks: bool = False
    """Whether --nproc runs it on several ranks."""
    also_finite: tuple[StepSeries, ...] = ()
    """The series that must stay finite, besides the losses."""
    can_trace_nan: bool = True
    """Whether its job has backward passes, from which `--profile nan` follows a NaN back."""
    loads_a_model: bool = False
    counts_inferences: bool = False
    reads_card_health: bool = False


_ALL_STEPS = "all steps run, all numbers finite"

TRAITS: dict[Kind, Traits] = {
    "training": Traits(
        Source.TRAINING,
        (_ALL_STEPS,),
        has_engines=True,
        takes_ranks=True,
        also_finite=(StepSeries.GRAD_NORM,),
        loads_a_model=True,
    ),
    "inference": Traits(
        Source.INFERENCE,
        (_ALL_STEPS,),
        also_finite=(StepSeries.LOGIT_DRIFT,),
        loads_a_model=True,
        can_trace_nan=False,
        counts_inferences=True,
    ),
    "card": Traits(
        Source.CARD,
        (_ALL_STEPS, "products repeat and match the CPU", "no ECC error, narrow link or slowdown"),
        can_trace_nan=False,
        takes_ranks=True,
        reads_card_health=True,
    ),
    # A script's gradient norm may be inf: under fp16 it overflows routinely, and the step is skipped.
    "command": Traits(
        Source.PROBE,
        ("it exits with 0, all losses are finite, and it can have learnt",),
        has_worker=False,
        has_own_exit_code=True,
    ),
    "log": Traits(Source.LOG, ("all losses are finite",), has_worker=False, runs_here=False),
    "attached": Traits(Source.LOG, (), has_worker=False, runs_here=False, is_attached=True),
}
