"""Which sets of speed-ups to try next.

Changes are tried in bundles, as some pay only together: bf16 slows a step that waits for Python, until CUDA
graphs take the launches away. A bundle that does harm is taken apart, to find the change that does it.
"""

from gputui.analysis.tuning.measurement import BASELINE, SpeedUpSet
from gputui.protocol.speedups import ENGINES, SpeedUp, in_order, listed
from gputui.trials.tune.evidence import Evidence

_WORKERS, _BF16 = frozenset({SpeedUp.WORKERS}), frozenset({SpeedUp.BF16})
_PRECISION = _BF16 | {SpeedUp.CHANNELS_LAST}
_WAITS_FOR_DATA = 0.1
_ONLY_WAITS_FOR_DATA = 0.9
_SLOWER = 0.93
_CONCURRENCY_FOR_ALL = 4
"""With so many trials side by side, it is quicker to compile at once than to wait for the simple ones."""


def next_sets(evidence: Evidence, usable: SpeedUpSet, concurrency: int) -> list[SpeedUpSet]:
    """The sets of changes to try next, if any are left. It notes in the evidence which are to blame."""
    if suspects := find_culprits(evidence):
        return suspects
    usable -= evidence.culprits
    if _is_slower(evidence, _WORKERS, BASELINE):
        usable -= _WORKERS
    simple, switches = usable - ENGINES, usable - ENGINES - _PRECISION
    # Workers can cost more than they gain, which would hide the gains of the others.
    is_input_bound = evidence.baselines[0].data_share >= _WAITS_FOR_DATA
    sets = [usable & _WORKERS] if is_input_bound or _is_slower(evidence, switches, BASELINE) else []
    sets += [switches, simple]
    bf16_is_slower = _is_slower(evidence, simple, switches)
    if bf16_is_slower:
        sets.append(simple - _BF16)
    if (untried := _untried(evidence, sets)) and concurrency < _CONCURRENCY_FOR_ALL:
        return untried
    if not only_waits_for_data(evidence):
        sets += _compiled(evidence, usable, bf16_is_slower)
    return _untried(evidence, sets)


def only_waits_for_data(evidence: Evidence) -> bool:
    """Whether even the fastest set leaves nothing for a compiler to gain."""
    has_tried_workers = any(SpeedUp.WORKERS in changes for changes in evidence.trials)
    is_final = has_tried_workers or SpeedUp.WORKERS in evidence.baselines[0].why_not
    return is_final and evidence.trials[evidence.fastest()][0].data_share >= _ONLY_WAITS_FOR_DATA


def _compiled(evidence: Evidence, usable: SpeedUpSet, bf16_is_slower: bool) -> list[SpeedUpSet]:
    simple = usable - ENGINES - {SpeedUp.REPLAY}  # Compiling and replay together are cuda_graphs.
    sets = []
    if SpeedUp.CUDA_GRAPHS in usable:
        graphs = simple | {SpeedUp.CUDA_GRAPHS}
        sets.append(graphs)
        # If it is the fastest, each of its changes is going to be left out in turn anyway.
        if bf16_is_slower and graphs in evidence.healthy and evidence.fastest() != graphs:
            sets.append(graphs - _BF16)
    has_compiled = any(SpeedUp.COMPILE in changes for changes in evidence.healthy)
    if SpeedUp.COMPILE in usable and not has_compiled:
        sets.append((simple - _BF16 if bf16_is_slower else simple) | {SpeedUp.COMPILE})
    return sets


def _is_slower(evidence: Evidence, changes: SpeedUpSet, than: SpeedUpSet) -> bool:
    return {changes, than} <= set(evidence.healthy) and evidence.gain(changes, than) < _SLOWER


def _untried(evidence: Evidence, sets: list[SpeedUpSet]) -> list[SpeedUpSet]:
    return [changes for changes in dict.fromkeys(sets) if changes not in evidence.trials]


def find_culprits(evidence: Evidence) -> list[SpeedUpSet]:
    """Blames each change that spoils a healthy set by itself. Returns the sets that would show the next."""
    for changes in sorted(evidence.faults, key=len):
        fault = evidence.faults[changes]
        if changes & evidence.culprits:
            continue
        base = max((tried for tried in evidence.healthy if tried < changes), key=len)
        suspects = [fault.culprit] if fault.culprit else in_order(changes - base)
        if len(suspects) > 1:
            return _untried(evidence, [base | {suspect} for suspect in suspects])
        if fault.outcome == "failed" and base and not fault.culprit:  # It may work alone.
            fault = fault._replace(reason=f"on top of {listed(base)}: {fault.reason}")
        evidence.blamed[suspects[0]] = fault
    return []
