"""Chooses the changes for each training call of a model, and compares them with the plain call before use.

They are compared for each new size of batch, to within a factor of two on every axis, and again now and then.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.budgets import RecheckTimer
from gputui.speedups.check import tolerance
from gputui.speedups.check.comparison import Results
from gputui.speedups.check.rehearsal import Inconclusive, Pass, Rehearsal, as_pass
from gputui.speedups.check.values import Flat, Unsupported
from gputui.speedups.models.attention import Attention
from gputui.speedups.models.bf16 import Bf16
from gputui.speedups.models.change import ModelChange, Subject, TrainingCall
from gputui.speedups.models.channels_last import ChannelsLast
from gputui.speedups.models.compile import Compile, why_no_cuda_graphs
from gputui.speedups.models.no_checkpointing import NoCheckpointing
from gputui.speedups.models.process_switches import CudnnBenchmark, Tf32
from gputui.torch_private import speedups as private
from gputui.torch_tools.patching import AnyFunction

CHANGES = (Compile, Bf16, ChannelsLast, NoCheckpointing, Attention, CudnnBenchmark, Tf32)
"""Each wraps the call that those before it have made."""
Variant = tuple[ModelChange, ...]
"""Those that are on for a call."""


class Mismatch(NamedTuple):
    reason: str
    is_silent: bool
    """A difference in the results may have been there in earlier steps. An error would have shown."""


class CheckedChanges:
    def __init__(self, subject: Subject, plain: AnyFunction, inputs: Flat) -> None:
        self._subject, self._board, self._plain = subject, subject.board, plain
        self._functions: dict[Variant, AnyFunction] = {(): plain}
        self._checked: dict[Hashable, list[set[ModelChange]]] = {}
        """By the size of a batch, the changes that have matched together."""
        self._recheck = RecheckTimer()
        self._outside_effect = subject.footprint.outside_effect
        """A model that has one is compared only once, at the same call on every rank."""
        board = self._board
        if (
            board.fits(SpeedUp.CUDA_GRAPHS, why_no_cuda_graphs(subject))
            and SpeedUp.CUDA_GRAPHS in board.wanted
        ):
            board.wanted |= {SpeedUp.COMPILE, SpeedUp.REPLAY}
        self.changes: list[ModelChange] = []
        for change in (kind(subject) for kind in CHANGES):
            reason = change.why_not(inputs)
            if self._outside_effect and not (
                change.may_draw_otherwise and (change.speedup in board.named or not board.is_auto)
            ):
                reason = reason or f"the model cannot be run twice to check it, as {self._outside_effect}"
            if board.fits(change.speedup, reason):
                self.changes.append(change)

    def choose(self, inputs: Flat, has_a_graph: Callable[[Variant, Flat], bool]) -> Variant:
        """The changes for a call, switched on. It may run extra passes first."""
        wanted = tuple([change for change in self.changes if self._board.is_on(change.speedup)])
        if not wanted:
            self.switch(())
            return ()
        rehearse = functools.cache(lambda: self._rehearse(inputs))
        call = TrainingCall(inputs, rehearse, lambda: has_a_graph(wanted, inputs))
        variant = tuple([change for change in wanted if self._takes(change, call)])
        size = tuple([length.bit_length() for tensor in inputs.tensors for length in tensor.shape])
        if variant and self._outside_effect and self._checked:
            variant = tuple(change for change in variant if change.speedup in self._board.in_use)
        elif variant and not any(checked.issuperset(variant) for checked in self._checked.get(size, ())):
            # A batch that is padded for a graph has that graph's shape, which has been checked.
            is_replayed = variant == wanted and call.is_replayed()
            variant = variant if is_replayed else self._those_that_match(variant, call)
            if variant and not is_replayed:
                self._checked.setdefault(size, []).append(set(variant))
        elif variant and self._recheck.is_due and not private.is_profiler_on():
            variant = self._those_that_match(variant, call, is_a_recheck=True)
        self.switch(variant)
        for change in variant:
            self._board.use(change.speedup)
        return variant

    def function(self, variant: Variant) -> AnyFunction:
        if variant not in self._functions:
            self._functions[variant] = variant[-1].wrapped(self.function(variant[:-1]))
        return self._functions[variant]

    def switch(self, variant: Variant) -> None:
        for change in self.changes:
            change.switch(change in variant)

    def _rehearse(self, inputs: Flat) -> tuple[Rehearsal, Pass]:
        self._board.leave_step_untimed()
        self.switch(())
        rehearsal = Rehearsal(self._subject.model, self._subject.footprint, inputs)
        if rehearsal.watch.outside_effect and not self._outside_effect:
            raise Unsupported(
                f"the model cannot be run twice to check it, as {rehearsal.watch.outside_effect}"
            )
        return rehearsal, as_pass(self._plain, inputs)

    def _takes(self, change: ModelChange, call: TrainingCall) -> bool:
        try:
            return change.takes(call)
        except Exception as error:
            self._turn_off([change], error)
            return False

    # Comparing

    def _those_that_match(
        self, variant: Variant, call: TrainingCall, *, is_a_recheck: bool = False
    ) -> Variant:
        with self._recheck.spending():
            try:
                rehearsal, plain = call.rehearse()
                reference = rehearsal.reference(plain)
            except Inconclusive:
                return ()
            except Exception as error:
                self._turn_off(variant, error)
                return ()
            mismatch = self._mismatch(variant, rehearsal, reference)
            if mismatch is None:
                self._board.matched(*(change.speedup for change in variant))
                return variant
            if len(variant) == 1 or self._outside_effect:
                for change in variant:
                    self._reject(change, mismatch, is_a_recheck)
                return ()
            kept: Variant = ()
            for change in reversed(variant):
                if mismatch := self._mismatch((change, *kept), rehearsal, reference):
                    self._reject(change, mismatch, is_a_recheck)
                else:
                    kept = (change, *kept)
            return kept

    def _reject(self, change: ModelChange, mismatch: Mismatch, is_a_recheck: bool) -> None:
        self._board.turn_off(change.speedup, mismatch.reason, is_too_late=is_a_recheck and mismatch.is_silent)

    def _mismatch(self, variant: Variant, rehearsal: Rehearsal, reference: Results) -> Mismatch | None:
        try:
            self.switch(variant)
            results = rehearsal.run(as_pass(self.function(variant), rehearsal.inputs))
        except Exception as error:
            reraise_if_the_scripts(error)
            return Mismatch(f"it raised {one_line(error)}", is_silent=False)
        finally:
            self.switch(())
        reason = self._disagreement(variant, rehearsal, results, reference)
        return Mismatch(reason, is_silent=True) if reason else None

    def _disagreement(
        self, variant: Variant, rehearsal: Rehearsal, results: Results, reference: Results
    ) -> str | None:
        plain = as_pass(self._plain, rehearsal.inputs)
        # Every rank must run the same passes of a model that talks to the others.
        if self._outside_effect or any(change.lowers_the_precision for change in variant):
            self._board.inexact.update(
                change.speedup for change in variant if self._outside_effect or change.lowers_the_precision
            )
            return tolerance.gross_disagreement(rehearsal, results, reference, plain)
        reason = tolerance.disagreement(rehearsal, results, reference, plain)
        named = [change for change in variant if change.speedup in self._board.named]
        if reason and rehearsal.has_drawn and any(change.may_draw_otherwise for change in named):
            self._board.inexact.update(change.speedup for change in named if change.may_draw_otherwise)
            return tolerance.gross_disagreement(rehearsal, results, reference, plain)
        return reason

    def _turn_off(self, changes: Iterable[ModelChange], error: Exception) -> None:
        reraise_if_the_scripts(error)
        reason = str(error) if isinstance(error, Unsupported) else f"checking it raised {one_line(error)}"
        for change in changes:
            self._board.turn_off(change.speedup, reason)
            change.leave_unchecked()
