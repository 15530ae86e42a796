"""A terminal dashboard for people who train on GPUs.

`log` and `step` are for a script that `gputui run` watches. Anywhere else they do nothing. `speed_up` works
in any script.
"""

import os
import sys

__version__ = "0.1.0"
__all__ = ["log", "speed_up", "step"]

_WATCH_VARIABLE = "GPUTUI_WATCH"
# A watched command brings its own Python. Compared here, as that would break a graph in torch 2.6.
_PYTHON_IS_TOO_OLD = sys.version_info < (3, 9)


def log(**values: object) -> None:
    """Adds a point to the chart of each name. A value is a number or a scalar tensor."""
    if _watched():
        from gputui.probe import manual

        manual.log(values)


def step(loss: object = None) -> None:
    """Ends a step, for a loop that has no backward pass in torch."""
    if _watched():
        from gputui.probe import manual

        manual.step(loss)


def speed_up(*names: str) -> None:
    """Applies speed-ups as `gputui run --speedups` does; no names means `auto`. Call it before training."""
    from gputui.protocol.speedups import AUTO, SpeedUp

    known = [AUTO, *map(str, SpeedUp)]
    unknown = [name for name in names if name not in known]
    if unknown:
        raise ValueError("There is no speed-up " + repr(unknown[0]) + ". There are " + ", ".join(known) + ".")
    import torch  # noqa: F401 - Under gputui, this starts the probe, whose hooks must come first.

    if _watched():
        from gputui.probe import manual

        manual.speed_up(names or [AUTO])
    else:
        from gputui.speedups.start import start

        start(names or [AUTO])


def _watched() -> bool:
    """Whether gputui is watching. False while torch.compile traces, so that it finds nothing to compile."""
    if _PYTHON_IS_TOO_OLD:
        return False
    compiler = sys.modules.get("torch.compiler")
    return not (compiler and compiler.is_compiling()) and _WATCH_VARIABLE in os.environ
