"""The names of the silent bugs and NaN origins that the probe reports. The analysis words each."""

from typing import Literal

MistakeKind = Literal[
    "grads_not_cleared",
    "not_in_optimizer",
    "softmax_before_loss",
    "sigmoid_before_loss",
    "loss_broadcast",
    "eval_mode",
    "clip_before_unscale",
    "same_shuffle",
    "workers_repeat",
]

GradientState = Literal["none", "zero", "not_finite", "finite"]
"""The gradients that an update had. They are listed from the least use to the most."""

Obstacle = Literal["no_backward", "detached", "never_stepped", "frozen", "other_weights"]
"""Something in a script's structure that keeps its weights from changing."""

NanPlace = Literal["input", "forward", "loss", "backward", "update"]
"""Where in a step a NaN or inf arose, in the order of a step."""
