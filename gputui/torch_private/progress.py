"""For how far a job is, its checkpoints, and a trial's pacing. Each is looked up only when it is used."""

from __future__ import annotations

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from gputui.torch_private.core import LoaderIterator

SCHEDULER_FIRST_STEP = "_initial_step"
LOAD_CHECKPOINT = "_load"
"""In torch.serialization. Unlike `load`, no script holds it under a name of its own."""
SAVE_DISTRIBUTED = "_save_state_dict"


def reads_by_index(iterator: LoaderIterator) -> bool:
    """As opposed to reading an IterableDataset."""
    return bool(iterator._dataset_kind == 0)


def last_in_sequence(scheduler: LRScheduler) -> tuple[int, LRScheduler] | None:
    """For a SequentialLR: the step at which its last scheduler takes over, and that scheduler."""
    state = vars(scheduler)
    return (state["_milestones"][-1], state["_schedulers"][-1]) if "_milestones" in state else None


# A trial's pacing


def has_live_workers(iterator: Any) -> bool:
    return not getattr(iterator, "_shutdown", True)


def requested_batches(iterator: Any) -> int:
    """How many the workers have been asked for, and the script has not yet taken."""
    return int(iterator._send_idx - iterator._rcvd_idx)


def ready_batches(iterator: Any) -> int:
    """How many of those they have prepared."""
    # A task holds its worker and, once that has come, its batch.
    out_of_order = sum(map(len, iterator._task_info.values())) - len(iterator._task_info)
    try:
        return int(out_of_order + iterator._data_queue.qsize())
    except NotImplementedError:  # On macOS.
        return out_of_order
