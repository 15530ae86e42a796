"""Decides for each call of one module whether to study it, to capture it, or to replay it."""

from __future__ import annotations

import time
from collections.abc import Hashable

import torch
from torch.nn import Module

from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.check.comparison import is_finite
from gputui.speedups.check.footprint import Footprint
from gputui.speedups.check.rehearsal import ChangesItsInputs, Inconclusive, Pass, Rehearsal, as_pass
from gputui.speedups.check.values import Flat, Unsupported
from gputui.speedups.replay.call_kind import CallKind
from gputui.speedups.replay.graph_maker import (
    GraphMaker,
    NoRoom,
    ReplayTools,
    Variant,
    disagreement,
    is_a_wait,
)
from gputui.speedups.replay.graphed_pass import GraphedPass
from gputui.torch_private import speedups as private
from gputui.torch_tools.patching import AnyFunction

_MOST_WASTED_CAPTURES = 2
_MOST_LAYOUTS = 8
_MOST_VALUES_ON_THE_HOST = 4_096


class Replayer:
    def __init__(self, module: Module, device: torch.device, tools: ReplayTools, *, has_parts: bool) -> None:
        self._module, self._device, self._tools, self._has_parts = module, device, tools, has_parts
        self._kinds: dict[Hashable, CallKind] = {}
        self._maker = GraphMaker(module, tools, self.release)

    def plan(self, function: AnyFunction, variant: Variant, inputs: Flat) -> GraphedPass | AnyFunction:
        """What to call for these inputs. `variant` stands for the other speed-ups that `function` has."""
        kind = self._kind_of(inputs)
        if kind.is_refused or self._maker.is_full:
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
        self._maker.lanes.clear()

    def has_a_graph(self, variant: Variant, inputs: Flat) -> bool:
        kind = self._kind_of(inputs)
        graphs = kind.graphs.get(self._signature_to_use(kind, variant, inputs)[0], []) if kind.graphs else []
        return any(graphed.lane.is_free and graphed.watch.is_unchanged() for graphed in graphs)

    def _kind_of(self, inputs: Flat) -> CallKind:
        modes = self._module.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        key = modes, frozenset([place for place, tensor in enumerate(inputs.tensors) if tensor.requires_grad])
        return self._kinds.get(key) or self._kinds.setdefault(key, CallKind(self._device))

    def _plan(
        self, kind: CallKind, function: AnyFunction, variant: Variant, inputs: Flat
    ) -> GraphedPass | AnyFunction:
        signature, length = self._signature_to_use(kind, variant, inputs)
        if kind.padding and length:
            kind.padded_calls[kind.padding.padded_length(inputs.tensors) or length] += 1
        graphs = kind.graphs.get(signature, [])
        for graphed in graphs:
            if graphed.lane.is_free and graphed.watch.is_unchanged():
                if (
                    kind.recheck.is_due
                    and not private.is_profiler_on()
                    and not self._recheck(kind, graphed, inputs)
                ):
                    return function
                self._tools.vram.note_a_replay()
                self._tools.board.set_ups.earn()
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
        if kind.is_waiting and self._tools.board.is_auto:
            self._tools.board.leave_step_untimed()
            return function
        is_due = is_worth_it or kind.wants_padding or not kind.is_studied
        if (
            not (is_due and Footprint.can_be_taken())
            or private.is_profiler_on()
            or not self._tools.board.set_ups.take_a_turn()
        ):
            return function
        if not kind.is_studied:
            return kind.studying(function, self._module, self._tools.backward_watch, self._tools.patches)
        try:
            return (
                self._set_up(kind, as_pass(function, inputs, must_keep_its_inputs=True), variant, inputs)
                or function
            )
        except (Inconclusive, NoRoom, torch.OutOfMemoryError) as error:
            kind.put_off(signature)
            if not isinstance(error, Inconclusive):
                self._tools.board.decline(SpeedUp.REPLAY, "there is no room for its graphs in the VRAM")
                kind.may_be_padded = False
            if isinstance(error, torch.OutOfMemoryError):  # A pool cannot shrink.
                self.release()
            return function

    def _signature_to_use(
        self, kind: CallKind, variant: Variant, inputs: Flat
    ) -> tuple[Hashable, int | None]:
        """The call's signature, and its padded length. A rare length takes a longer one's graph."""
        padding = kind.padding
        length = (
            padding.padded_length(inputs.tensors) if padding and padding.layout == inputs.layout else None
        )
        signature = self._signature(kind, variant, inputs, length)
        if length and signature not in kind.graphs and kind.is_rare(length):
            for longer in sorted(other for other in kind.padded_calls if other > length):
                if (other := self._signature(kind, variant, inputs, longer)) in kind.graphs:
                    return other, longer
        return signature, length

    def _signature(self, kind: CallKind, variant: Variant, inputs: Flat, length: int | None) -> Hashable:
        """What calls must share to share a graph."""
        padding, device = kind.padding, self._device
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
        return variant, autocast, inputs.layout, tuple(forms)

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

    def _set_up(self, kind: CallKind, plain: Pass, variant: Variant, inputs: Flat) -> GraphedPass | None:
        rehearsal = self._maker.rehearse(kind, inputs)
        if kind.wants_padding and not self._maker.try_padding(kind, rehearsal, plain):
            return None
        began = time.perf_counter()
        signature, length = self._signature_to_use(kind, variant, inputs)
        with kind.recheck.spending():
            graphed = self._maker.make(kind, rehearsal, plain, variant, length)
        if graphed is None:
            return None
        graphed.cost_s = time.perf_counter() - began
        others = kind.graphs.get(signature, [])
        stale = [other for other in others if not other.watch.is_unchanged()]
        del stale[
            -len(self._maker.lanes) :
        ]  # The latest state stays, as a GAN may freeze and thaw its weights.
        kind.graphs[signature] = [*(other for other in others if other not in stale), graphed]
        self._tools.board.matched(SpeedUp.REPLAY)
        self._tools.board.use(SpeedUp.REPLAY)
        self._tools.walks.install()
        return graphed

    # What ends it

    def _recheck(self, kind: CallKind, graphed: GraphedPass, inputs: Flat) -> bool:
        """Says whether the graph may be used."""
        board, used = self._tools.board, next(iter(graphed.uses), ())
        board.leave_step_untimed()
        with kind.recheck.spending():
            try:
                rehearsal = Rehearsal(self._module, kind.footprint, inputs)
                reference = rehearsal.run(graphed.plain, used)
                if not is_finite(reference):
                    return True
                reason = rehearsal.side_effect or disagreement(graphed, rehearsal, used, reference)
            except torch.OutOfMemoryError:
                return True
        if reason:
            board.turn_off(SpeedUp.REPLAY, reason, is_too_late=True)
        else:
            board.matched(SpeedUp.REPLAY)
        return not reason

    def _refuse(self, kind: CallKind, reason: str) -> None:
        name = type(self._module).__name__
        self._tools.board.decline(SpeedUp.REPLAY, f"for {name}, {reason}")
        if kind.graphs:
            self._tools.board.notify(SpeedUp.REPLAY, f"no longer takes {name} as a whole: {reason}")
        kind.is_refused = True
        kind.graphs.clear()
        if not any(other.graphs for other in self._kinds.values()):
            self._maker.lanes.clear()


def _why_not_captured(error: BaseException) -> str:
    if is_a_wait(error):
        return "a call waits for the GPU, or copies from the host"
    return f"capturing it raised {one_line(error)}"
