"""Gives each backward pass its FLOPs, and chooses the few passes that are measured.

Passes that call the same models, and make as many nodes, are of one kind. The first of a kind is measured,
and so is one at a size that its cost model has not been checked at. The rest are predicted.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from gputui.probe.core.backward.losses import BackwardPass
from gputui.probe.core.steps.tracker import WARMUP_STEPS
from gputui.probe.observers.flops import autograd_graph
from gputui.probe.observers.flops.batches import MANY_CALLS, PassStructure, input_size
from gputui.probe.observers.flops.calls import Model, ModelCall
from gputui.probe.observers.flops.cost_model import CostModel, InputSize
from gputui.probe.observers.flops.formulas import Flops, Uncountable
from gputui.probe.observers.flops.forward_profile import ForwardProfile
from gputui.torch_private import flops as private
from gputui.torch_tools.own_work import own_work

_MOST_MEASURED_STEPS = 24
"""A step with a measurement is slow, and stays out of the timing."""
_MOST_KINDS_IF_EXACT = 4
_MOST_KINDS = 12
"""Further kinds with the same models, as a loop over positions makes, are predicted from all of those."""
_FIRST_RECHECK = 2_000
"""Work may change while the shapes do not, so each kind is measured again, at ever rarer steps."""
_FIRST_RECHECK_IF_IT_SELECTS = 8
_RECHECKS_THIN_OUT_BY = 4
_MOST_PROFILES_IN_A_PASS = 32
_MOST_REPEATS = 2
"""A model that is called more often outside the graph is being evaluated, or is acting."""


@dataclass(eq=False)
class _Kind:
    structure: PassStructure
    recheck_at: int
    cost: CostModel = field(default_factory=CostModel)
    """That of its graph."""
    members: int = 0
    """In a family, which stands for all the kinds with the same models: how many those are."""


@dataclass
class _RunningPass:
    calls: list[ModelCall]
    kind: _Kind
    family: _Kind
    is_measured: bool = False
    is_hidden: bool = False
    """Whether a speed-up has been at work in its step. It is then taken to be like the last one seen."""
    in_graph: Flops = field(default_factory=Flops)
    forward_in_graph: defaultdict[ModelCall | None, Flops] = field(default_factory=lambda: defaultdict(Flops))

    @cached_property
    def first_nodes(self) -> list[int]:
        return [call.nodes.start for call in self.calls]

    def maker_of(self, node_number: int) -> ModelCall | None:
        place = bisect_right(self.first_nodes, node_number) - 1
        return self.calls[place] if place >= 0 and node_number in self.calls[place].nodes else None


class PassCounter:
    def __init__(self) -> None:
        self.step = 0
        """The one under way, from 0."""
        self.uncountable: str | None = None
        """Why the script has no FLOPs. Its tokens and samples are still counted."""
        self.has_measured = False
        """Whether it has done so since the latest update."""
        self.trained: set[int] = set()
        """The ids of the weights that have had a gradient."""
        self.running: _RunningPass | None = None
        self._measured_steps: set[int] = set()
        self._kinds: dict[Hashable, _Kind] = {}
        self._families: dict[Hashable, _Kind] = {}
        self._latest_kinds: dict[Hashable, _Kind] = {}
        self._size = InputSize()
        """That of the latest pass with calls. One that has none works on the same inputs."""
        self._earlier_nodes: list[range] = []
        """Those whose forward work an earlier pass of the step has had."""
        self._ungraphed: defaultdict[Hashable, CostModel] = defaultdict(CostModel)
        """The cost of what calls do outside the graph: all of a teacher's work, or frozen first layers'."""
        self._unchecked: dict[tuple[Model, bool], tuple[CostModel, int]] = {}
        """For a model with or without gradients, which of those last wanted a profile, and in which step."""
        self._node_at_last_pass = 0
        self._own_work_before_the_step = own_work.count
        self._profiles = 0

    @property
    def wants_next_step(self) -> bool:
        return (
            any(step >= self.step - 1 for _, step in self._unchecked.values()) and ForwardProfile.can_start()
        )

    def give_up(self, reason: str) -> None:
        self.uncountable = self.uncountable or reason

    def start_profile(self, call: ModelCall) -> ForwardProfile | None:
        """Profiles a call that is about to run, if its work outside the graph has to be measured."""
        if self.uncountable or call.model.is_hidden or self._profiles >= _MOST_PROFILES_IN_A_PASS:
            return None
        if unchecked := self._unchecked.get((call.model, call.has_grad)):
            cost, step = unchecked
            # A call that does not come again in the next step is an evaluation's.
            is_wanted = step >= self.step - 1 and cost.needs_check(input_size([call]))
        else:
            is_first = not (self.step or self._kinds or self._profiles)
            is_wanted = is_first and call.has_grad and call.model.count_frozen_matrices() > 0
        if not (is_wanted and ForwardProfile.can_start() and self._spend_step()):
            return None
        self._profiles += 1
        return ForwardProfile()

    def start(self, backward: BackwardPass, calls: list[ModelCall]) -> PassStructure | None:
        """None if there is no telling what the pass does."""
        self._profiles = 0
        with_grad = [call for call in calls if call.has_grad]
        models, nodes = self._kind_of(with_grad, backward)
        self._node_at_last_pass = private.next_node_number()
        family = self._families.get(models)
        if own_work.count != self._own_work_before_the_step:
            kind = self._latest_kinds.get(models)
            self.running = _RunningPass(calls, kind, family, is_hidden=True) if kind and family else None
            return kind.structure if kind else None
        kind = self._kinds.get((models, nodes))
        if family and family.members >= (_MOST_KINDS_IF_EXACT if family.cost.is_exact else _MOST_KINDS):
            kind = kind or family
        is_due = kind is None or any(call.profile for call in calls) or self._needs_check(kind, with_grad)
        if is_due and self._spend_step():
            structure = PassStructure(backward.graph, with_grad, self._earlier_nodes)
            family = self._families.setdefault(models, _Kind(structure, _FIRST_RECHECK))
            if kind is None:
                selects = autograd_graph.selects(backward.graph)
                kind = _Kind(structure, _FIRST_RECHECK_IF_IT_SELECTS if selects else _FIRST_RECHECK)
                self._kinds[models, nodes] = kind
                family.members += 1
            kind.structure = family.structure = structure
            while kind.recheck_at <= self.step:
                kind.recheck_at *= _RECHECKS_THIN_OUT_BY
            self.running = _RunningPass(calls, kind, family, is_measured=True)
            self.read_graph(backward, is_nested=False)
        elif family:
            self.running = _RunningPass(calls, kind or family, family)
        if self.running is None:
            return None
        self._latest_kinds[models] = self.running.kind
        return self.running.kind.structure

    def read_graph(self, backward: BackwardPass, *, is_nested: bool) -> None:
        """Adds its nodes to the pass that is being measured, if one is."""
        running = self.running
        if not (running and running.is_measured):
            return
        running.kind.structure.leaves |= set(backward.graph.leaves)
        if backward.inputs and not set(map(id, backward.inputs)).issuperset(backward.graph.leaves):
            self.give_up("a backward pass for only some of its graph's gradients")
        # The nodes of a reentrant checkpoint stand for work of the call that has made the checkpoint.
        checkpoint = private.running_node_number() if is_nested else None
        try:
            for node, number in autograd_graph.numbered_nodes(backward.graph).items():
                call = running.maker_of(number if checkpoint is None else checkpoint)
                if (is_nested or not (call and call.compiled)) and (flops := autograd_graph.node_flops(node)):
                    is_counted = not is_nested and any(number in nodes for nodes in self._earlier_nodes)
                    forward = Flops() if is_counted else flops[0]
                    running.in_graph = running.in_graph.plus(forward).plus(flops[1])
                    running.forward_in_graph[call] = running.forward_in_graph[call].plus(forward)
        except (Uncountable, RuntimeError) as error:  # A nested tensor has no shape, for one.
            self.give_up(str(error).partition("\n")[0])

    def finish(self, running: _RunningPass) -> float | None:
        """The FLOPs of the pass, which are known only once its nested passes have run."""
        self.running = None
        structure = running.kind.structure
        used = structure.used([call for call in running.calls if call.has_grad])
        if running.is_measured:
            self.trained |= structure.leaves
        beside = _calls_beside(running.calls, used, self.trained)
        self._earlier_nodes += [call.nodes for call in (*used, *(beside or ()))]
        for call in used:
            call.model.is_trained = True
        self._size = structure.size(used) if used else self._size
        try:
            return None if self.uncountable else self._flops(running, used, beside)
        except Uncountable as error:
            self.give_up(str(error))
            return None

    def forget_passes(self) -> None:
        self.running = None
        self._size = InputSize()
        self._earlier_nodes = []
        self._own_work_before_the_step = own_work.count
        self._node_at_last_pass = private.next_node_number()

    def _spend_step(self) -> bool:
        if self.step not in self._measured_steps and len(self._measured_steps) >= _MOST_MEASURED_STEPS:
            self.give_up("too many steps that differ in their work")
            return False
        self._measured_steps.add(self.step)
        self.has_measured = True
        return True

    def _kind_of(self, calls: list[ModelCall], backward: BackwardPass) -> tuple[Hashable, Hashable]:
        """The models that a pass calls, and how many nodes they make, which shows a change in a model."""
        if not calls:
            return (), (private.next_node_number() - self._node_at_last_pass, len(self._earlier_nodes))
        if len(calls) > MANY_CALLS:  # As in an episode, whose length varies.
            return frozenset(call.model for call in calls), None
        models = tuple((call.model, call.continues_a_graph) for call in calls)
        return (models, len(backward.inputs)), private.next_node_number() - calls[0].nodes.start

    def _needs_check(self, kind: _Kind, with_grad: list[ModelCall]) -> bool:
        if self.uncountable:
            return False
        if self.step < WARMUP_STEPS and len(kind.cost.measurements) < 2:
            return True  # The step is not timed anyway.
        used = kind.structure.used(with_grad)
        size = kind.structure.size(used) if used else self._size
        return kind.cost.needs_check(size) or (self.step >= kind.recheck_at and kind.cost.has_work)

    def _flops(
        self, running: _RunningPass, used: list[ModelCall], beside: list[ModelCall] | None
    ) -> float | None:
        others = [self._outside_the_graph(call, running, is_used=True) for call in used]
        others += [self._outside_the_graph(call, running, is_used=False) for call in beside or ()]
        outside = sum(filter(None, others))
        if running.is_measured:
            for kind in {running.kind, running.family}:
                kind.cost.add(self._size, running.in_graph, outside)
        predicted = running.kind.cost.predict(self._size)
        if (
            beside is None
            or None in others
            or (running.is_hidden and not running.kind.cost.covers(self._size))
        ):
            return None
        return outside + (running.in_graph.total if running.is_measured else predicted)

    def _outside_the_graph(self, call: ModelCall, running: _RunningPass, *, is_used: bool) -> float | None:
        """None until a call like it has been profiled."""
        structure = running.kind.structure
        if call.compiled:
            if call.compiled.uncountable:
                raise Uncountable(call.compiled.uncountable)
            return call.compiled.forward + (call.compiled.backward if is_used else 0)
        if not call.model.matrices or (is_used and call.model.matrices <= structure.leaves):
            return 0
        cost = self._ungraphed[call.model, call.has_grad, structure.frozen.get(call.model)]
        size = input_size([call])
        if running.is_hidden:
            return max(cost.predict(size), 0) if cost.covers(size) else None
        if call.profile and running.is_measured:
            cost.add(size, call.profile.flops().minus(running.forward_in_graph[call]), running.in_graph.total)
        if not self.step or cost.needs_check(size):
            self._unchecked[call.model, call.has_grad] = cost, self.step
        return max(cost.predict(size), 0) if cost.measurements else None


def _calls_beside(calls: list[ModelCall], used: list[ModelCall], trained: set[int]) -> list[ModelCall] | None:
    """The calls outside a pass's graph that feed it: a frozen backbone, a teacher, or a GAN's generator.

    The model that the pass trains is being evaluated or is acting when it runs outside the graph. The result
    is None if it is unclear which calls belong to the training.
    """
    own = {call.model for call in used}
    rows = {call.rows for call in used}
    beside = []
    for call in calls:
        # A compiled graph with no weights, such as the Muon optimizer's, is no model.
        if call.model in own or not call.model.weights or (call.compiled and not call.compiled.forward):
            continue
        if call.model.weights.isdisjoint(trained) or (call.is_training and call.rows in rows):
            beside.append(call)
    repeats = Counter(call.model for call in beside)
    return beside if max(repeats.values(), default=0) <= _MOST_REPEATS else None
