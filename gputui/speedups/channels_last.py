"""channels_last: images go into a model with their channels innermost, as convolutions read them fastest.

Each layer then keeps that layout. The weights stay as they are, since safetensors could not save them in it.
"""

from __future__ import annotations

import torch

from gputui.speedups.forward_wrapper import ForwardWrapper


def why_not(wrapper: ForwardWrapper) -> str | None:
    kinds = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
    convolutions = [part for part in wrapper.model.modules() if isinstance(part, kinds)]
    images = [value for value in wrapper.arguments if torch.is_tensor(value) and value.dim() == 4]
    if not (convolutions and images):
        return "it is given no images" if convolutions else "it has no 2D convolution"
    if any(not tensor.is_contiguous() for tensor in (*images, *(part.weight for part in convolutions))):
        return "the script already uses it"
    return None


def apply(wrapper: ForwardWrapper) -> None:
    wrapper.input_changes.append(lambda t: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t)
    wrapper.output_changes.append(lambda t: t.contiguous() if t.dim() == 4 else t)
