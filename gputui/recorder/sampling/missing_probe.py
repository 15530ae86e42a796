"""Detects a process of the job that has imported torch without the probe."""

from contextlib import suppress
from pathlib import Path

import psutil

from gputui import events
from gputui.protocol.notices import Topic
from gputui.protocol.scratch import ARRIVED_FILE, STARTUP_FOLDER
from gputui.recorder.processes import is_python

_TORCH = b"libtorch_python"


class MissingProbeDetector:
    """Reads the memory map of each Python, until it shows the probe's file or torch's library."""

    def __init__(self) -> None:
        self._arrived: set[psutil.Process] = set()
        self._reported = False

    def poll(self, processes: list[psutil.Process]) -> events.Notice | None:
        self._arrived.intersection_update(processes)
        for process in () if self._reported else processes:
            if process in self._arrived or not is_python(process):
                continue
            memory_map = _memory_map(process)
            if ARRIVED_FILE.encode() in memory_map:
                self._arrived.add(process)
            # A map is read in pieces, and one that changes meanwhile can lack a line. So look twice.
            elif _TORCH in memory_map and _lacks_the_probe(_memory_map(process)):
                self._reported = True
                message = (
                    f"Process {process.pid} uses torch, and the probe never arrived in it. {_why(process)}"
                )
                return events.notice(Topic.PROBE_ABSENT, message)
        return None


def _lacks_the_probe(memory_map: bytes) -> bool:
    return _TORCH in memory_map and ARRIVED_FILE.encode() not in memory_map


def _memory_map(process: psutil.Process) -> bytes:
    try:
        return Path(f"/proc/{process.pid}/maps").read_bytes()
    except OSError:
        return b""


def _why(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        if STARTUP_FOLDER not in process.environ().get("PYTHONPATH", ""):
            return "The command has replaced PYTHONPATH. Add to it instead, as in PYTHONPATH=.:$PYTHONPATH."
    return (
        "It comes through PYTHONPATH, which Python ignores under -I, -E and -S. It needs Python 3.9, and no "
        "other sitecustomize earlier on that path."
    )
