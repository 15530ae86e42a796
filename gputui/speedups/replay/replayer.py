"""Decides for each call of one module whether to study it, to capture it, or to replay it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch.nn import Module

from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.check.comparison import Results, is_finite
from gputui.speedups.check.rehearsal import ChangesItsInputs, Inconclusive, Pass, Rehearsal, Used, as_pass
from gputui.speedups.check.values import Flat, Unsupported
from gputui.speedups.replay.backward_use import BackwardWatch
from gputui.speedups.replay.call_kind import CallKind
from gputui.speedups.replay.feeding import Feeder
from gputui.speedups.replay.graphed_pass import GraphedPass, Lane
from gputui.speedups.replay.padding import Padding, PaddingFeeder, reference_and_dropouts
from gputui.speedups.switchboard import Switchboard
from gputui.speedups.vram import Vram
from gputui.torch_private import speedups as private
from gputui.torch_tools.own_work import own_work
from gputui.torch_tools.patching import AnyFunction, Patches

_MOST_LANES = 4
_MOST_WASTED_CAPTURES = _MOST_FAILED_CAPTURES = 2
_MOST_USES = 3
_MOST_LAYOUTS = 8
_MOST_VALUES_ON_THE_HOST = 4_096
_POOL_TO_ACTIVATIONS = 2


class ReplayTools(NamedTuple):
    """What the replayers of a device share."""

    board: Switchboard
    patches: Patches
    vram: Vram
    backward_watch: BackwardWatch
    take_part: Callable[[Module], None]
    """Gives a part of a module a replayer of its own."""


class Replayer:
    def __init__(self, module: Module, device: torch.device, tools: ReplayTools, *, has_parts: bool) -> None:
        self._module, self._device, self._tools, self._has_parts = module, device, tools, has_parts
        self._kinds: dict[Hashable, CallKind] = {}
        self._lanes: list[Lane] = []

    def plan(self, function: AnyFunction, variant: Hashable, inputs: Flat) -> GraphedPass | AnyFunction:
        """What to call for these inputs. `variant` stands for the other speed-ups that `function` has."""
        kind = self._kind_of(inputs)
        if kind.is_refused or (len(self._lanes) == _MOST_LANES and not self._free_lane()):
            return function
        try:
            return self._plan(kind, function, variant, inputs)
        except Exception as error:
            reraise_if_the_scripts(error)
            reason = str(error) if isinstance(error, Unsupported) else _why_not_captured(error)
            # A call that fills a cache of keys and values is decoding, and so are its parts.
            is_decoding = isinstance(error, ChangesItsInputs) and not torch.is_grad_enabled()
            self._refuse(kind, reason)
            if self._has_parts and not is_decoding:
                for part in kind.footprint.parts_of(self._module, error):
                    self._tools.take_part(part)
            return function

    def release(self) -> None:
        """Gives up all the graphs and their memory. They are captured again if there is room."""
        for kind in self._kinds.values():
            kind.graphs.clear()
        self._lanes = []

    def has_a_graph(self, variant: Hashable, inputs: Flat) -> bool:
        kind = self._kind_of(inputs)
        graphs = kind.graphs.get(self._signature(kind, variant, inputs)[0], []) if kind.graphs else []
        return any(graphed.lane.is_free and graphed.watch.is_unchanged() for graphed in graphs)

    def _kind_of(self, inputs: Flat) -> CallKind:
        modes = self._module.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = modes, frozenset([place for place, tensor in enumerate(inputs.tensors) if tensor.requires_grad])
        return self._kinds.get(key) or self._kinds.setdefault(key, CallKind(self._device))

    def _plan(
        self, kind: CallKind, function: AnyFunction, variant: Hashable, inputs: Flat
    ) -> GraphedPass | AnyFunction:
        signature, length = self._signature(kind, variant, inputs)
        graphs = kind.graphs.get(signature, [])
        for graphed in graphs:
            if graphed.lane.is_free and graphed.watch.is_unchanged():
                if (
                    kind.recheck.is_due
                    and not private.is_profiler_on()
                    and not self._recheck(kind, graphed, inputs)
                ):
                    return function
                return graphed
        kind.note(inputs.layout, inputs.tensors)
        if reason := kind.why_no_gain(is_asked_for=not self._tools.board.is_auto) or kind.use.obstacle:
            self._refuse(kind, reason)
            return function
        if inputs.opaque and kind.is_studied:
            raise Unsupported(f"it is given a {type(inputs.opaque[0]).__name__}, which cannot be copied")
        if len(kind.layouts) > _MOST_LAYOUTS and not kind.graphs and torch.is_grad_enabled():
            raise Unsupported("its calls keep getting other numbers or names")
        if graphs and not any(graphed.watch.is_unchanged() for graphed in graphs):
            self._note_a_change(kind, graphs)
        is_worth_it = kind.is_worth_a_graph(signature, is_padded=length is not None)
        if not kind.is_studied:
            self._tools.board.leave_step_untimed()
            return kind.studying(function, self._tools.backward_watch, self._tools.patches)
        if (
            not (is_worth_it or kind.wants_padding)
            or private.is_profiler_on()
            or not kind.footprint.can_be_taken()
        ):
            return function
        self._tools.board.leave_step_untimed()
        try:
            return (
                self._set_up(kind, as_pass(function, inputs, must_keep_its_inputs=True), variant, inputs)
                or function
            )
        except (Inconclusive, torch.OutOfMemoryError) as error:
            kind.put_off(signature)
            if isinstance(error, torch.OutOfMemoryError):
                self._tools.board.decline(SpeedUp.REPLAY, "there is no room for its graphs in the VRAM")
                kind.may_be_padded = False
            return function

    def _signature(self, kind: CallKind, variant: Hashable, inputs: Flat) -> tuple[Hashable, int | None]:
        """What calls must share to share a graph, and the length that this one is padded to."""
        padding, device = kind.padding, self._device
        length = (
            padding.padded_length(inputs.tensors) if padding and padding.layout == inputs.layout else None
        )
        forms: list[Hashable] = []
        for place, tensor in enumerate(inputs.tensors):
            if padding and length and place in padding.fillers:
                forms.append((tensor.dtype, len(tensor), length))
            elif tensor.device == device:
                forms.append((tensor.dtype, tensor.shape, tensor.stride()))
            elif tensor.is_cpu and tensor.numel() <= _MOST_VALUES_ON_THE_HOST and not tensor.requires_grad:
                forms.append((tensor.dtype, tensor.shape, *tensor.flatten().tolist()))
            else:
                raise Unsupported("its inputs lie on another device")
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        return (variant, autocast, inputs.layout, *forms), length

    def _note_a_change(self, kind: CallKind, graphs: list[GraphedPass]) -> None:
        """The module is no longer as it was for any of these graphs, so it may run other code now."""
        newest = graphs[-1]
        if newest.cost_s:  # Otherwise this has been noted.
            has_paid = 2 * newest.replays * (kind.host_s or 0) > newest.cost_s
            kind.wasted_captures = 0 if has_paid else kind.wasted_captures + 1
            kind.is_followed = False
            for others in kind.graphs.values():
                others[-1].cost_s = 0
            if kind.wasted_captures > _MOST_WASTED_CAPTURES:
                raise Unsupported(f"the script keeps changing {newest.watch.name_of_the_change()}")

    # Capturing

    def _set_up(self, kind: CallKind, plain: Pass, variant: Hashable, inputs: Flat) -> GraphedPass | None:
        rehearsal = Rehearsal(self._module, kind.footprint, inputs)
        if kind.footprint.launches_graphs:
            raise Unsupported("the script already uses CUDA graphs")
        if rehearsal.watch.others:
            raise Unsupported("it has sparse or quantized tensors, or lies on several devices")
        if rehearsal.watch.outside_effect:
            raise Unsupported(rehearsal.watch.outside_effect)
        if kind.wants_padding:
            self._try_padding(kind, rehearsal, plain)
            if kind.padding is None:
                return None
        began = time.perf_counter()
        signature, length = self._signature(kind, variant, inputs)
        with kind.recheck.checking():
            graphed = self._capture(kind, rehearsal, plain, length)
        if graphed is None:
            return None
        graphed.cost_s = time.perf_counter() - began
        others = kind.graphs.get(signature, [])
        stale = [other for other in others if not other.watch.is_unchanged()]
        del stale[-len(self._lanes) :]  # The latest state stays, as a GAN may freeze and thaw its weights.
        kind.graphs[signature] = [*(other for other in others if other not in stale), graphed]
        self._tools.board.matched(SpeedUp.REPLAY)
        self._tools.board.use(SpeedUp.REPLAY)
        return graphed

    def _try_padding(self, kind: CallKind, rehearsal: Rehearsal, plain: Pass) -> None:
        try:
            kind.padding = Padding(
                self._module, rehearsal, plain, next(iter(kind.use.uses), ()), max(kind.lengths)
            )
        except Inconclusive:
            kind.lengths = {max(kind.lengths)}
        except Exception as error:
            reraise_if_the_scripts(error)
            kind.may_be_padded = False
            self._tools.board.decline(
                SpeedUp.REPLAY, f"its batches vary in length, and cannot be padded: {error}"
            )

    def _capture(
        self, kind: CallKind, rehearsal: Rehearsal, plain: Pass, length: int | None
    ) -> GraphedPass | None:
        vram, uses = self._tools.vram, list(kind.use.uses)
        references: dict[Used, Results] = {}
        feeder = Feeder(self._device)
        for used in uses or [()]:
            if kind.padding and length:
                references[used], dropouts = reference_and_dropouts(rehearsal, plain, used)
                feeder = PaddingFeeder(kind.padding, rehearsal, length, dropouts)
                rehearsal.run(feeder.as_pass(plain), used)  # Libraries set up for a shape at its first use.
            else:
                references[used] = rehearsal.reference(plain, used)
        if self._has_side_effects(kind, rehearsal):
            return None
        lane = self._free_lane()
        more_bytes = _POOL_TO_ACTIVATIONS * rehearsal.activation_bytes - (lane.pool.size_bytes if lane else 0)
        if not vram.has_room_for_graphs(max(more_bytes, 0)):
            raise torch.OutOfMemoryError
        if lane is None:
            with own_work.extra_pass():
                self._lanes.append(lane := Lane(vram.new_pool(self.release)))
        _return_cached_memory(self._device)
        on_surprise = functools.partial(self._surprised, kind)
        graphed = GraphedPass(
            rehearsal, plain, feeder, lane, uses, next(iter(references.values())), on_surprise
        )
        if not vram.has_room_for_graphs(0):
            self.release()
            raise torch.OutOfMemoryError
        for used, reference in references.items():
            if reason := _disagreement(graphed, rehearsal, used, reference):
                raise Unsupported(f"when it is replayed, {reason}")
        return None if self._has_side_effects(kind, rehearsal) else graphed

    def _has_side_effects(self, kind: CallKind, rehearsal: Rehearsal) -> bool:
        """The first time, it may only be filling a cache for a new shape."""
        if effect := rehearsal.watch.outside_effect or rehearsal.side_effect:
            kind.failed_captures += 1
            if kind.failed_captures >= _MOST_FAILED_CAPTURES:
                raise Unsupported(effect)
        return bool(effect)

    def _free_lane(self) -> Lane | None:
        return next((lane for lane in self._lanes if lane.is_free), None)

    # What ends it

    def _recheck(self, kind: CallKind, graphed: GraphedPass, inputs: Flat) -> bool:
        """Says whether the graph may be used."""
        board, used = self._tools.board, next(iter(graphed.uses), ())
        board.leave_step_untimed()
        with kind.recheck.checking():
            try:
                rehearsal = Rehearsal(self._module, kind.footprint, inputs)
                reference = rehearsal.run(graphed.plain, used)
                if not is_finite(reference):
                    return True
                reason = rehearsal.side_effect or _disagreement(graphed, rehearsal, used, reference)
            except torch.OutOfMemoryError:
                return True
        if reason:
            board.turn_off(SpeedUp.REPLAY, reason)
        else:
            board.matched(SpeedUp.REPLAY)
        return not reason

    def _surprised(self, kind: CallKind, used: Used | None) -> None:
        kind.graphs.clear()
        if used is None or len(kind.use.uses) >= _MOST_USES:
            kind.use.obstacle = "the script runs its backward passes in more ways than graphs can"
        else:
            kind.use.add(used)

    def _refuse(self, kind: CallKind, reason: str) -> None:
        name = type(self._module).__name__
        self._tools.board.decline(SpeedUp.REPLAY, f"for {name}, {reason}")
        if kind.graphs:
            self._tools.board.notify(SpeedUp.REPLAY, f"no longer takes {name} as a whole: {reason}")
        kind.is_refused = True
        kind.graphs.clear()
        if not any(other.graphs for other in self._kinds.values()):
            self._lanes = []


def _disagreement(graphed: GraphedPass, rehearsal: Rehearsal, used: Used, reference: Results) -> str | None:
    results = graphed.rehearse(rehearsal, used)
    return rehearsal.disagreement(results, reference, graphed.plain, used, epsilon=rehearsal.epsilon())


def _why_not_captured(error: BaseException) -> str:
    if "captur" in str(error).lower():
        return "a call waits for the GPU, or copies from the host"
    return f"capturing it raised {one_line(error)}"


def _return_cached_memory(device: torch.device) -> None:
    """A capture cannot take the blocks that the allocator keeps for plain calls, nor free them."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 2 * torch.cuda.memory_reserved(device):
        torch.cuda.empty_cache()
