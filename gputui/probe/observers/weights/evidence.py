"""The `learning` record: whether the weights change and stay finite, and what their gradients are."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import get_args

from torch import Tensor
from torch.optim import Optimizer

from gputui.probe.core.script.optimizers import gradients_of
from gputui.probe.core.steps.deferred import Numbers
from gputui.probe.transport.sender import Send
from gputui.protocol.mistakes import GradientState, Obstacle
from gputui.torch_private.inspection import has_hooks_after_step, is_custom_function
from gputui.torch_tools import summaries
from gputui.torch_tools.graph import Graph
from gputui.torch_tools.modules import Models

_STATES: tuple[GradientState, ...] = get_args(GradientState)
_MOST_ZERO_UPDATES = 50
"""Gradients that are 0 after another library's update, which may have cleared them, are followed so long."""
_LEAST_ZERO_UPDATES = 20
_SENT_EVERY = 10

ReadLater = Callable[[dict[int, Tensor], Callable[[Numbers], object]], None]


class DeadGradients:
    """Gradients that have turned exactly 0. From a sample that finds that on, every update is looked at."""

    def __init__(self) -> None:
        self.longest_pause = 0
        """The steps of the longest stretch that has ended."""
        self._were_alive = False
        self._first_step: int | None = None
        self._last_step = 0

    @property
    def is_following(self) -> bool:
        return self._were_alive and self._first_step is not None

    @property
    def steps(self) -> int:
        """Those of the stretch under way, if there were gradients before it."""
        return self._last_step - self._first_step + 1 if self._were_alive and self._first_step else 0

    def note(self, step: int, *, are_alive: bool) -> None:
        if are_alive:
            self.longest_pause = max(self.longest_pause, step - (self._first_step or step))
            self._were_alive, self._first_step = True, None
        else:
            self._first_step, self._last_step = self._first_step or step, step


class LearningEvidence:
    def __init__(self, read_later: ReadLater, send: Send) -> None:
        self.has_changed = False
        self.not_finite: dict[int, tuple[str | None, int]] = {}
        """By id, the weights that have turned NaN or inf: the name of each, and the step that showed it."""
        self._read_later, self._send = read_later, send
        self._dead = DeadGradients()
        self._gradients_on_their_way = 0
        self._checksums: dict[int, int] = {}
        self._unchanged_steps = self._updates = 0
        self._is_blind = False
        """Whether some weight cannot be read, and so may have changed."""
        self._gradients: GradientState | None = None
        self._began_not_finite: set[int] = set()
        self._trains_its_own = self._has_trainable = self._has_stepped = self._has_a_rate = False
        self._saw_a_graph = self._has_optimizer = self._reaches_a_weight = False
        self._updates_keep_grads = True
        """Torch's optimizers leave the gradients as they found them, unless the script has added a hook."""
        self._had_no_pass = False
        self._sent: Mapping[str, object] = {}

    @property
    def wants_weights(self) -> bool:
        return not (self.has_changed or self._is_blind)

    @property
    def wants_gradients(self) -> bool:
        is_worth_following = self._updates_keep_grads or self._updates < _MOST_ZERO_UPDATES
        if self._dead.is_following or self._gradients_on_their_way:
            return True
        return self.wants_weights or (self._gradients == "zero" and is_worth_following)

    def begin(self, weights: dict[int, Tensor], step: int) -> None:
        """Takes weights as they are before their first update. A mask among them may hold -inf."""
        if self.wants_weights:
            self.compare(weights, step - 1)
        self._read_later(summaries.largest(weights), self._note_how_they_began)

    def note_structure(self, graph: Graph, weights: dict[int, Tensor]) -> None:
        self._saw_a_graph = True
        # A reentrant checkpoint, or a compiled graph, may hide its weights in an autograd function.
        has_functions = any(map(is_custom_function, graph.inputs))
        self._reaches_a_weight = self._reaches_a_weight or has_functions or bool(graph.parameters)
        self._has_optimizer = self._has_optimizer or bool(weights)
        self._has_trainable = self._has_trainable or any(weight.requires_grad for weight in weights.values())
        self._trains_its_own = self._trains_its_own or any(key in weights for key in graph.leaves)

    def update_without_a_pass(self, weights: dict[int, Tensor], count: int) -> None:
        """Takes an update that comes before any backward pass, and how many such there have been."""
        self._had_no_pass = self._has_stepped = True
        self.compare(weights, count)

    def note_pass(self) -> None:
        """The updates before the first pass were not training. They may have wound a scheduler forward."""
        if self._had_no_pass:
            self._had_no_pass = self._has_stepped = False
            self._read_later({}, self._start_afresh)  # After the checksums that are still on their way.

    def note_update(self, optimizer: Optimizer) -> None:
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        self._updates_keep_grads &= is_torchs and not has_hooks_after_step(optimizer)
        rates = [group.get("lr") for group in optimizer.param_groups]
        self._has_a_rate = self._has_a_rate or any(
            not isinstance(rate, (int, float)) or rate for rate in rates
        )
        self._has_stepped = True
        self._updates += 1

    def compare(self, weights: dict[int, Tensor], steps: int) -> None:
        """Looks for a change in weights that have had so many steps."""
        sums = summaries.checksums(weights)
        if not sums or any(key not in sums and weight.numel() for key, weight in weights.items()):
            self._is_blind = True
        self._read_later(sums, partial(self._compared, steps))

    def check_finite(self, weights: dict[int, Tensor], step: int) -> None:
        self._read_later(summaries.largest(weights), partial(self._checked, step))

    def look_at_gradients(self, weights: dict[int, Tensor], step: int) -> None:
        def note(sizes: Numbers) -> None:
            self._gradients_on_their_way -= is_a_sample
            self._note_gradients(step, sizes)

        # The steps after a sample are looked at too, in case it turns out to be the start of a stretch.
        is_a_sample = not self.wants_gradients
        self._gradients_on_their_way += is_a_sample
        gradients = gradients_of(weights)
        self._read_later(summaries.largest(gradients), note)

    def _note_gradients(self, step: int, sizes: Numbers) -> None:
        self._dead.note(step, are_alive=any(sizes.values()))
        state: GradientState = "finite" if any(sizes.values()) else "zero" if sizes else "none"
        if not all(map(math.isfinite, sizes.values())):
            state = "not_finite"
        self._gradients = max(state, self._gradients or state, key=_STATES.index)

    def give_up(self) -> None:
        """Takes back that no weight has changed, as later steps will not be looked at."""
        self._is_blind = True

    def send_later(self) -> None:
        """`send`, once all that is being read has come."""
        self._read_later({}, lambda _: self.send())

    def send(self, *, final: bool = False) -> None:
        """Sends what is known, if that has changed. A count that only goes up is sent now and then."""
        name, step = next(iter(self.not_finite.values()), (None, None))
        steps = 0 if self.has_changed or not self._would_see_a_change() else self._unchanged_steps
        fields = {
            "changed": self.has_changed,
            "unchanged_steps": steps if final else min(steps - steps % _SENT_EVERY, 10 * _SENT_EVERY),
            "gradients": self._gradients,
            "obstacle": None if self.has_changed else self._obstacle(),
            "zero_rate": self._has_stepped and not (self._has_a_rate or self.has_changed),
            "only_decays": self._only_decays(),
            "dead_steps": self._dead.steps if final else 0,
            "longest_pause": self._dead.longest_pause if final and self._dead.steps else 0,
            "bad_weight": name,
            "bad_by_step": step,
        }
        if fields != self._sent:
            self._sent = fields
            self._send("learning", process=os.getpid(), **fields)

    def _only_decays(self) -> bool:
        is_sure = self._updates_keep_grads and self._updates >= _LEAST_ZERO_UPDATES and not self._is_blind
        return is_sure and self.has_changed and self._gradients == "zero"

    def _would_see_a_change(self) -> bool:
        """With no optimizer at work, a script may keep its weights in new tensors at each step."""
        return not self._is_blind and (self._has_stepped or self._trains_its_own)

    def _obstacle(self) -> Obstacle | None:
        if self._had_no_pass:
            return "no_backward"
        if not (self._saw_a_graph and self._has_optimizer):
            return None
        if not self._has_stepped:
            return "never_stepped"
        if not self._has_trainable:
            return "frozen"
        if self._gradients != "none" or self._trains_its_own:
            return None
        return "other_weights" if self._reaches_a_weight else "detached"

    def _start_afresh(self, _: Numbers) -> None:
        self.has_changed = False
        self._checksums = {}
        self._unchanged_steps = 0

    def _compared(self, steps: int, sums: Numbers) -> None:
        if any(self._checksums.setdefault(key, checksum) != checksum for key, checksum in sums.items()):
            self.has_changed = True
        self._unchanged_steps = max(self._unchanged_steps, steps)

    def _note_how_they_began(self, sizes: Numbers) -> None:
        bad = {key for key, size in sizes.items() if not math.isfinite(size)}
        self._began_not_finite |= bad - self.not_finite.keys()

    def _checked(self, step: int, sizes: Numbers) -> None:
        new = []
        for key, size in sizes.items():
            if math.isfinite(size):
                self.not_finite.pop(key, None)  # The script may have gone back to a checkpoint.
            elif key not in self.not_finite and key not in self._began_not_finite:
                new.append(key)
        if new:
            models = Models()
            self.not_finite.update({key: (models.name(key), step) for key in new})
