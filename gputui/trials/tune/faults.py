"""What can be wrong with a trial of `tune`, and which speed-up is to blame."""

from typing import Literal, NamedTuple

from gputui.analysis.tuning import same_data
from gputui.analysis.tuning.measurement import Measurement, SpeedUpSet
from gputui.protocol.speedups import SpeedUp, listed

_LIKELIEST_FIRST = (
    SpeedUp.COMPILE,
    SpeedUp.BF16,
    SpeedUp.TF32,
    SpeedUp.REPLAY,
    SpeedUp.NO_CHECKPOINTING,
    SpeedUp.WORKERS,
    SpeedUp.CACHE_DATA,
    SpeedUp.CHANNELS_LAST,
    SpeedUp.ATTENTION,
    SpeedUp.CUDNN_BENCHMARK,
    SpeedUp.FUSED_OPTIMIZER,
)
_FOR_DATA = frozenset({SpeedUp.WORKERS, SpeedUp.CACHE_DATA})


class Fault(NamedTuple):
    outcome: Literal["failed", "changes_results", "not_tried"]
    """The last is for a loss that has strayed, with no time left to see whether the baseline's does too."""
    reason: str
    suspects: SpeedUpSet
    may_be_chance: bool = False


def fault_of(trial: Measurement, baselines: list[Measurement]) -> Fault | None:
    """What shows in a single trial."""
    if step := trial.first_non_finite_step:
        return Fault(
            "changes_results", f"the loss is {trial.losses[step - 1]:g} at step {step:,}", trial.changes
        )
    if trial.failure:
        return Fault("failed", trial.failure, trial.changes)
    if trial.other_results:
        said = frozenset(name for name in SpeedUp if trial.other_results.startswith(f"{name} "))
        return Fault(
            "changes_results", trial.other_results, said or trial.changes & _FOR_DATA or trial.changes
        )
    if SpeedUp.WORKERS in trial.changes and (
        reason := same_data.difference([baseline.loaders for baseline in baselines], trial.loaders)
    ):
        return Fault("changes_results", reason, frozenset({SpeedUp.WORKERS}))
    for name in trial.changes & trial.choice.failed.keys():
        return Fault("failed", trial.choice.failed[name], frozenset({name}))
    return None


class Blame:
    """Leaves out one suspect at a time. If the fault comes again, it is cleared, and the next left out."""

    def __init__(self) -> None:
        self.faults: dict[SpeedUp, Fault] = {}
        """Those that are left out."""
        self._cleared: set[SpeedUp] = set()
        self._on_suspicion: SpeedUp | None = None

    def add(self, fault: Fault, trusted: SpeedUpSet) -> None:
        """The `trusted` ones have run well together, and so are the last to be suspected."""
        if self._on_suspicion and self.faults[self._on_suspicion].outcome == fault.outcome:
            del self.faults[self._on_suspicion]
            self._cleared.add(self._on_suspicion)
        suspects = [name for name in _LIKELIEST_FIRST if name in (fault.suspects - trusted or fault.suspects)]
        culprit = next((name for name in suspects if name not in self._cleared), suspects[0])
        self._on_suspicion = culprit if len(suspects) > 1 and culprit not in self._cleared else None
        if self._on_suspicion:
            fault = fault._replace(reason=f"the likeliest cause in {listed(suspects)}: {fault.reason}")
        self.faults[culprit] = fault
