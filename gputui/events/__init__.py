"""The records of a run's events file. docs/run-folder.md describes the format."""

import math
import time
from typing import Any

import msgspec

from gputui.events.base import NodeRecord, RankRecord, Record
from gputui.events.diagnoses import Checksums, Failure, Learning, Mistake, Origin, Shortage
from gputui.events.logged import Logged, Printed
from gputui.events.nodes import Exit, Gpu, GpuSample, Host, HostSample, Stall, Stopping
from gputui.events.profiles import Call, Operator, Profile
from gputui.events.progress import Progress
from gputui.events.ranks import Account, Device, FactsRecord, NonFinite, Notice, Stack, Stage, Steps
from gputui.protocol.limits import Limit
from gputui.protocol.notices import Topic

__all__ = [
    "FORMAT",
    "Account",
    "Call",
    "Checksums",
    "Device",
    "Event",
    "Exit",
    "FactsRecord",
    "Failure",
    "Gpu",
    "GpuSample",
    "Host",
    "HostSample",
    "Learning",
    "Logged",
    "Mistake",
    "NodeRecord",
    "NonFinite",
    "Notice",
    "Operator",
    "Origin",
    "Printed",
    "Profile",
    "Progress",
    "RankRecord",
    "Record",
    "Routine",
    "Shortage",
    "Stack",
    "Stage",
    "Stall",
    "Steps",
    "Stopping",
    "decode",
    "dropped",
    "to_json",
]

FORMAT = 1

Routine = Steps | Logged | GpuSample | HostSample
"""The records that keep coming."""
_FromRank = Stage | Device | FactsRecord | Notice | Steps | NonFinite | Account | Profile | Failure | Stack
_Diagnosis = Shortage | Origin | Mistake | Learning | Checksums
_Own = Logged | Printed | Progress
Event = _FromRank | _Diagnosis | _Own | Stall | Host | HostSample | Gpu | GpuSample | Stopping | Exit

# Lax, so that the strings "nan", "inf" and "-inf" are read as floats.
_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event, strict=False)


def decode(line: bytes) -> Event | None:
    """The record on a line, or None if the line is damaged."""
    try:
        return _decoder.decode(line)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def dropped(limit: Limit) -> Notice:
    """The notice that a limit has been reached, which bars a PASS."""
    return Notice(t=time.time(), topic=Topic.DROPPED, text=limit.value)


def to_json(value: object, *, pretty: bool = False) -> bytes:
    """JSON that keeps NaN and inf, as strings. msgspec alone writes null, and a lost NaN is a false PASS."""
    data = msgspec.json.encode(_spell_non_finite(msgspec.to_builtins(value)))
    return msgspec.json.format(data, indent=2) if pretty else data


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_non_finite(item) for item in value]
    return value
