"""Giving a resumed job its own step numbers. The probe counts from 1, and often learns of a resume later."""

from typing import TypeVar

from msgspec.structs import replace

from gputui import events
from gputui.protocol.reporters import ProgressSource

Record = TypeVar("Record", bound=events.Record)


def steps_before(progress: dict[str, events.Progress]) -> int:
    """How many steps the job had made before this run."""
    by_source = {
        by: record.steps_before for by, record in progress.items() if record.steps_before is not None
    }
    for library in (ProgressSource.TRAINER, ProgressSource.LIGHTNING):
        if library in by_source:
            return by_source[library]
    # A counter may be ahead for other reasons, as when it counts an environment's steps.
    if ProgressSource.CHECKPOINT not in progress:
        return 0
    printed = by_source.get(ProgressSource.PRINTED)
    restored = by_source.get(ProgressSource.SCHEDULER) or by_source.get(ProgressSource.CHECKPOINT)
    # A script may count from 0 or from 1, and its optimizer settles which.
    unit = progress[ProgressSource.PRINTED].steps_per_epoch or 1 if ProgressSource.PRINTED in progress else 1
    if printed is None or (restored and abs(printed - restored) <= unit):
        return restored or 0
    return printed


def shifted(record: Record, steps: int) -> Record:
    """A record with its steps moved on. Checksums keep their count, as only their order matters."""
    match record:
        case events.Steps():
            return replace(record, step=[step + steps for step in record.step])
        case events.Logged():
            moved = {name: [(at + steps, y) for at, y in points] for name, points in record.values.items()}
            return replace(record, values=moved)
        case events.Failure() | events.NonFinite() | events.Origin() | events.Stall() if record.step:
            return replace(record, step=record.step + steps)
        case events.Learning() if record.bad_by_step:
            return replace(record, bad_by_step=record.bad_by_step + steps)
        case events.Profile():
            return replace(record, first_step=record.first_step + steps)
    return record
