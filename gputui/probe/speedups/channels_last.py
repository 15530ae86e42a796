"""channels_last: images go into a model with their channels innermost, as convolutions read them fastest.

Each layer then keeps that layout. The weights stay as they are, since safetensors could not save them in it.
"""

from __future__ import annotations

import torch

from gputui.probe.speedups.lines import TREE_MAP, ModelLines, for_each_output
from gputui.probe.speedups.route import Route


def why_not(route: Route) -> str | None:
    kinds = (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
    convolutions = [part for part in route.model.modules() if isinstance(part, kinds)]
    images = [one for one in route.arguments if torch.is_tensor(one) and one.dim() == 4]
    if not (convolutions and images):
        return "it is given no images" if convolutions else "it has no 2D convolution"
    if any(not one.is_contiguous() for one in (*images, *(part.weight for part in convolutions))):
        return "the script already uses it"
    return None


def apply(route: Route) -> None:
    route.input_changes.append(lambda t: t.to(memory_format=torch.channels_last) if t.dim() == 4 else t)
    route.output_changes.append(lambda t: t.contiguous() if t.dim() == 4 else t)


def by_hand(route: Route) -> ModelLines:
    return ModelLines(
        once=[TREE_MAP],
        before=[
            "is_image = lambda t: torch.is_tensor(t) and t.dim() == 4",
            "last = lambda t: t.to(memory_format=torch.channels_last) if is_image(t) else t",
            "args, kwargs = map(last, args), {name: last(t) for name, t in kwargs.items()}",
        ],
        after=[for_each_output("lambda t: t.contiguous() if t.dim() == 4 else t")],
    )
