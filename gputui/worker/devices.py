"""Choosing the device. A GPU that torch cannot use is an error, never a reason to take the CPU."""

import os
import warnings

import torch

from gputui.hardware.gpus import installed_gpu
from gputui.probe.transport.failure import is_out_of_memory
from gputui.protocol.failures import one_line
from gputui.workloads.base import CannotRun

_OR_CPU = "To run on the CPU instead, pass --device cpu."


def choose(wanted: str, local_rank: int = 0) -> torch.device:
    """The device for a rank. Ranks take the cards in turn, and share them if there are too few."""
    if wanted == "cpu":
        return torch.device("cpu")
    # torch gives its reason for finding no GPU only as a warning.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if found is None:
        installed = installed_gpu()
        if wanted == "auto" and installed is None:
            return torch.device("cpu")
        start = f"This machine has {installed}, but" if installed else f"--device {wanted} finds no GPU:"
        reason = _why_unusable([str(warning.message) for warning in warned])
        raise CannotRun("no_gpu", f"{start} {reason} {_OR_CPU}")
    device = torch.device(found.type if wanted == "auto" else wanted)
    if device.type != found.type:
        raise CannotRun("no_gpu", f"This torch drives {found.type} devices. Pass --device {found.type}.")
    count = torch.accelerator.device_count()
    index = local_rank % count if device.index is None else device.index
    if index >= count:
        raise CannotRun("no_gpu", f"There is no {device}: torch sees {count}, numbered from 0.")
    return _start(torch.device(device.type, index))


def _start(device: torch.device) -> torch.device:
    """Launches one kernel on the device. A build with none for the card looks fine until then."""
    try:
        if torch.accelerator.device_count() > 1:
            torch.accelerator.set_device_index(device.index)
        torch.ones(8, device=device).sum().item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise CannotRun(
            "no_gpu",
            f"torch {torch.__version__} sees {device} but cannot run on it ({one_line(error)}). "
            f"Install a build that supports this card. {_OR_CPU}",
        ) from None
    return device


def _why_unusable(warned: list[str]) -> str:
    if not (torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None)):
        return f"torch {torch.__version__} is a CPU-only build. Install a GPU build of torch."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and not warned:
        return f"CUDA_VISIBLE_DEVICES='{visible}' may hide it from torch. Correct or unset that variable."
    if warned:
        warning = warned[0].split(". ")[0].split(" (Triggered")[0].rstrip(".")
        return f"torch says: {warning}. Update the driver, or install a torch built for an older CUDA."
    return "torch finds no working driver. Install one, or start the container with access to the GPU."
