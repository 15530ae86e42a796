"""Chooses the passes whose graphs are read, and finds for each other pass the readings that stand for it."""

from __future__ import annotations

from collections.abc import Hashable

from gputui.probe.core.steps.tracker import WARMUP_STEPS
from gputui.probe.observers.flops.calls import ModelCall
from gputui.probe.observers.flops.plans import MANY_CALLS, PassCount, Shapes, span_of
from gputui.probe.observers.flops.scaling import TOLERANCE, Scaling, differ, scaled

_MOST_NEW_KINDS, _MOST_CHECKS = 12, 20
"""How many graphs are read after the warm-up. Each costs the statistics a step."""
_MOST_CHECKS_IN_WARMUP = 12

Kind = tuple[Hashable, Hashable]
"""The models that a pass calls, and how many nodes they make, which shows a change in a model."""


def kind_of(calls: list[ModelCall], wanted_gradients: int, unseen_nodes: Hashable) -> Kind:
    """`unseen_nodes` stands in for the calls' nodes where some calls are unseen, and is None otherwise."""
    if len(calls) > MANY_CALLS:  # As in an episode, whose length varies.
        return frozenset(call.model for call in calls), None
    models = tuple((call.model, call.continues_a_graph) for call in calls), wanted_gradients
    return models, unseen_nodes or tuple(span_of(call)[1] - call.first_node for call in calls)


class Planner:
    def __init__(self) -> None:
        self.kinds: dict[Kind, Scaling] = {}
        self._by_models: dict[Hashable, list[Scaling]] = {}
        self._read_at: dict[Kind, int] = {}
        self._new_kinds = self._checks = self._checks_in_warmup = 0

    def may_read_new_kind(self, step: int) -> bool:
        self._new_kinds += step >= WARMUP_STEPS
        return self._new_kinds <= _MOST_NEW_KINDS

    def wants_check(self, kind: Kind, shapes: Shapes, step: int) -> bool:
        """Whether to read a pass of a known kind. In the warm-up, that costs the statistics nothing."""
        scaling = self.kinds[kind]
        if step < WARMUP_STEPS:
            if self._read_at[kind] < step:
                return True
            is_wanted = self._checks_in_warmup < _MOST_CHECKS_IN_WARMUP and scaling.wants_reading(shapes)
            self._checks_in_warmup += is_wanted
            return is_wanted
        if scaling.is_check_due(step):
            return True
        is_wanted = self._checks < _MOST_CHECKS and scaling.wants_reading(shapes)
        self._checks += is_wanted
        return is_wanted

    def add(self, kind: Kind, reading: PassCount, step: int) -> Scaling:
        self._read_at[kind] = step
        if kind in self.kinds:
            self.kinds[kind].add(reading)
        else:
            self.kinds[kind] = Scaling(reading, step)
            self._by_models.setdefault(kind[0], []).append(self.kinds[kind])
        return self.kinds[kind]

    def stand_in(self, kind: Kind) -> tuple[PassCount, Scaling | None] | None:
        """For a kind that is not read, the latest with the same models.

        Its FLOPs carry over only if they did between the kinds before, as for a loop over positions.
        """
        if not (others := self._by_models.get(kind[0])):
            return None
        latest = others[-1].latest
        readings = [one.latest for one in others[-4:-1]]
        errors = [differ(sum(scaled(latest, one.size)), sum(scaled(one, one.size))) for one in readings]
        return latest, others[-1] if max(errors, default=1) <= TOLERANCE else None
