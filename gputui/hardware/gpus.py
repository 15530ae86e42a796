"""The machine's GPUs. All code that reads a card without torch does it through this module."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from gputui import events

_NVIDIA = "an NVIDIA GPU"
# By PCI vendor and class. AMD's display chips are left out, as most cannot run torch.
_PCI_CLASSES = {
    "0x10de": (_NVIDIA, ("0x0300", "0x0302")),
    "0x1002": ("an AMD GPU", ("0x1200",)),
}


class GpuProcess(NamedTuple):
    pid: int | None
    """As the host counts. None where the driver gives no real id."""
    used_bytes: int | None


class GpuReader(Protocol):
    """One card. Any call may block for good if the driver hangs, so make it on a daemon thread."""

    info: events.Gpu

    def sample(self, *, health: bool = False, own_pids: set[int] | None = None) -> events.GpuSample:
        """Reads the card. `health` adds its link and errors, and `own_pids` a count of its processes."""

    def processes(self) -> list[GpuProcess] | None:
        """The processes that compute on the card. None if the driver does not say."""


class Gpus(NamedTuple):
    cards: Sequence[GpuReader] = ()
    driver: str | None = None
    problem: str | None = None
    """Why no card can be read, as a sentence."""
    has_library: bool = True
    """Whether the driver's library is installed at all."""


def find_gpus() -> Gpus:
    """The cards that can be read. Only NVIDIA's can, so far."""
    from gputui.hardware import nvml  # Late, so that the first frame does not wait for it.

    return nvml.find_gpus()


def installed_gpu() -> str | None:
    """Names a GPU that the machine has, whether or not its driver works."""
    with suppress(Exception):  # NVML fails in many ways, and the PCI bus is the second opinion.
        from gputui.hardware import nvml

        if nvml.count_cards():
            return _NVIDIA
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            name, classes = _PCI_CLASSES.get((device / "vendor").read_text().strip(), ("", ()))
            if (device / "class").read_text().startswith(classes):
                return name
    return None
