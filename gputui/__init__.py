"""A terminal dashboard for people who train on GPUs.

`log` and `step` are for a script that `gputui run` watches. Anywhere else they do nothing.
"""

import os

__version__ = "0.1.0"
__all__ = ["log", "step"]


def log(**values: object) -> None:
    """Adds a point to the chart of each name. A value is a number or a scalar tensor."""
    if "GPUTUI_WATCH" in os.environ:
        from gputui.probe import manual

        manual.log(values)


def step(loss: object = None) -> None:
    """Ends a step, for a loop that has no backward pass in torch."""
    if "GPUTUI_WATCH" in os.environ:
        from gputui.probe import manual

        manual.step(loss)
