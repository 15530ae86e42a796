"""The way that a model's training calls take. The speed-ups for models each add to it.

The model's weights, hooks and `forward` stay as they are. So do its copies, its checkpoints and its calls in
an evaluation, which a short trial may never have seen.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from gputui.probe.patches import never_compiled

Change = Callable[[torch.Tensor], torch.Tensor]


class Route:
    def __init__(self, model: Any, arguments: Any) -> None:
        """`arguments` are those of the call in which the model was found."""
        self.model, self.arguments = model, arguments
        self.weights = list(model.parameters())
        self.device_type: str = self.weights[0].device.type
        self.is_a_wrapper = type(model).__name__ == "OptimizedModule"
        """Whether it is what torch.compile has returned to the script."""
        self.script_compiles = self.is_a_wrapper or vars(model).get("_compiled_call_impl") is not None
        self.is_compiled_here = False
        # `Module.compile` also sets _compiled_call_impl, which torch leaves out of copies and pickles.
        self._slot = "forward" if self.is_a_wrapper else "_compiled_call_impl"
        self._source = self._slot if self.script_compiles else "_call_impl"
        self._plain = getattr(model, self._source)
        self._trains_in_eval_mode = not model.training
        self.fast: Callable[..., Any] = self._plain
        self.input_changes: list[Change] = []
        self.output_changes: list[Change] = []

    def uncompiled(self) -> tuple[Any, str]:
        """What to give to torch.compile, and how that is written."""
        if self.is_a_wrapper:
            return self.model._orig_mod, "model._orig_mod"
        call = self.model._call_impl
        if type(self.model).forward.__module__.startswith("torch."):  # Dynamo skips a call that starts there.
            written = "lambda *args, **kwargs: model._call_impl(*args, **kwargs)"
            return (lambda *args, **kwargs: call(*args, **kwargs)), written
        return call, "model._call_impl"

    def take(self) -> None:
        """Sends the model's training calls this way from now on."""
        model, plain, fast, any_mode = self.model, self._plain, self.fast, self._trains_in_eval_mode
        input_changes, output_changes = self.input_changes, self.output_changes

        def call(*args: Any, **kwargs: Any) -> Any:
            if not ((any_mode or model.training) and torch.is_grad_enabled()):
                return plain(*args, **kwargs)
            for change in input_changes:
                args, kwargs = changed((args, kwargs), change)
            output = fast(*args, **kwargs)
            for change in output_changes:
                output = changed(output, change)
            return output

        setattr(model, self._slot, never_compiled(call))

    def by_hand(self, setup: list[str], before: list[str], after: list[str]) -> list[str]:
        """The body of a function that does what `take` does, around the speed-ups' own lines."""
        trains = "model.training and torch.is_grad_enabled()"
        return [
            f"plain = fast = model.{self._source}",
            *setup,
            "",
            "def call(*args, **kwargs):",
            "    if not torch.is_grad_enabled():" if self._trains_in_eval_mode else f"    if not ({trains}):",
            "        return plain(*args, **kwargs)",
            *(f"    {line}" for line in before),
            "    output = fast(*args, **kwargs)",
            *(f"    {line}" for line in after),
            "    return output",
            "",
            f"model.{self._slot} = call  # Copies and checkpoints leave this out.",
        ]


def changed(value: Any, change: Change) -> Any:
    """A value with each tensor in it changed. It is itself if none was, whatever its containers are."""
    if isinstance(value, torch.Tensor):
        return change(value)
    any_changed = False

    def change_and_note(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal any_changed
        result = change(tensor)
        any_changed = any_changed or result is not tensor
        return result

    result = tree_map_only(torch.Tensor, change_and_note, value)
    return result if any_changed else value
