"""channels_last: images go into a model with their channels innermost, as convolutions read them fastest.

Each layer then keeps that layout. The weights stay as they are, since safetensors could not save them in it.
"""

from __future__ import annotations

from typing import Any

import torch

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.check.values import Flat, changed
from gputui.speedups.models.change import ModelChange
from gputui.torch_tools.patching import AnyFunction


class ChannelsLast(ModelChange):
    speedup = SpeedUp.CHANNELS_LAST
    may_draw_otherwise = True

    def why_not(self, inputs: Flat) -> str | None:
        kinds = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
        convolutions = [part for part in self.subject.model.modules() if isinstance(part, kinds)]
        images = [tensor for tensor in inputs.tensors if tensor.dim() == 4]
        if not (convolutions and images):
            return "it is given no images" if convolutions else "it has no 2D convolution"
        if any(not tensor.is_contiguous() for tensor in (*images, *(part.weight for part in convolutions))):
            return "the script already uses it"
        if all(image.is_contiguous(memory_format=torch.channels_last) for image in images):
            return "its images have one channel, or one pixel"
        if (
            len(convolutions) == 1
            and self.subject.board.is_auto
            and self.speedup not in self.subject.board.named
        ):
            return "it has only one convolution"
        return None

    def wrapped(self, call: AnyFunction) -> AnyFunction:
        def with_channels_last(*args: Any, **kwargs: Any) -> Any:
            # Not inside a container, which the model may write to.
            output = call(*map(_laid_out, args), **{name: _laid_out(value) for name, value in kwargs.items()})
            return changed(output, lambda tensor: tensor.contiguous() if tensor.dim() == 4 else tensor)

        return with_channels_last


def _laid_out(value: Any) -> Any:
    is_an_image = torch.is_tensor(value) and value.dim() == 4
    return value.to(memory_format=torch.channels_last) if is_an_image else value
