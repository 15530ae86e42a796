"""Follows a call of a module, to learn which Python it runs and whether it reaches outside the process."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from gputui.capture.graphs import without_garbage_collection
from gputui.protocol import frames
from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.speedups.check import traced_code
from gputui.speedups.check.random_state import Reseeding, has_cudnns_dropout
from gputui.torch_private import speedups as private
from gputui.torch_private.core import MODULE_CALL
from gputui.torch_tools.graph import Graph
from gputui.torch_tools.patching import Patches, never_compiled

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OUTSIDE = {
    **dict.fromkeys(("print", "write", "send", "sendall", "put", "open"), "it prints or writes"),
    **dict.fromkeys(("time", "time_ns", "perf_counter", "monotonic", "now", "sleep"), "it reads the clock"),
    "urandom": "it draws from the system's randomness",
    "retain_grad": "it keeps a gradient of its own",
}
"""By the name of a built-in function. No rehearsal could undo these, and no graph would repeat them."""
_TORCHS_OUTSIDE = {
    "register_hook": "it hooks its own gradients",
    **dict.fromkeys(
        (
            "all_reduce",
            "all_gather",
            "all_gather_into_tensor",
            "all_gather_single",
            "all_to_all",
            "all_to_all_single",
        ),
        "it talks to other ranks",
    ),
    **dict.fromkeys(
        (
            "broadcast",
            "barrier",
            "reduce_scatter",
            "reduce_scatter_tensor",
            "reduce_scatter_single",
            "isend",
            "irecv",
        ),
        "it talks to other ranks",
    ),
}
_CHECKPOINTS_FILE = os.path.join("utils", "checkpoint.py")
_GRAPHS_FILES = (os.path.join("cuda", "graphs.py"), "cudagraph_trees.py")
MOST_SAVED_BYTES = 256_000_000
"""Of a model's tensors, a rehearsal keeps copies of so many."""
_RUN_A_HOOK = Patches.run.__code__
ATTENTION = "scaled_dot_product_attention"


class Footprint:
    """It grows with each call that is followed."""

    is_being_taken = False
    """While any is, the parts of a model run as they are written."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.codes: traced_code.Functions = {}
        """The functions that have run, by themselves or as a part of compiled code."""
        self.runs_compiled_code = False
        self.is_complete = True
        """False if some of that was compiled before the speed-ups began."""
        self._callees: dict[int, dict[int, Module]] = {}
        """By the id of each module that has run, those that it has called itself."""
        self.checkpointers: set[int] = set()
        """The ids of those that have called `checkpoint` themselves."""
        self.autocast_types: set[torch.dtype] = set()
        self.hidden_state: dict[int, Tensor] = {}
        """Tensors that it changes, and that no Python object holds."""
        self._builtins: set[tuple[str, str]] = set()
        """The name of each that was called, and its caller's file."""
        self._running: list[int] = []
        self._hook: FrameType | None = None
        self.reseedings = 0
        """Their count as the latest real call began."""
        self._obstacle: str | None = None

    @staticmethod
    def can_be_taken() -> bool:
        """Not under another profiler of Python's calls."""
        return sys.getprofile() is None

    @contextmanager
    def following(self) -> Iterator[None]:
        self._running, self._hook = [], None
        Footprint.is_being_taken = True
        with without_garbage_collection():  # Its callbacks and finalizers would pass for the model's code.
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
                Footprint.is_being_taken = False

    @contextmanager
    def following_the_script(self, module: Module) -> Iterator[None]:
        """For a real call. A rehearsal could not put back a large model's weights, so they must not move."""
        before, self.reseedings = self._norms_if_large(module), Reseeding.count
        self.hidden_state.clear()
        with self.following():
            yield
        if self._norms_if_large(module) != before:
            self._obstacle = "each call changes its weights"

    def _norms_if_large(self, module: Module) -> list[float]:
        try:
            weights = [
                weight.detach()
                for weight in module.parameters()
                if is_plain(weight) and weight.is_floating_point()
            ]
            return _norms(weights) if sum(weight.nbytes for weight in weights) > MOST_SAVED_BYTES // 2 else []
        except Exception as error:
            self._give_up(error)
            return []

    def _give_up(self, error: Exception) -> None:
        """It has come up in the script's own call, which must go on."""
        reraise_if_the_scripts(error)
        self._obstacle = f"following its call raised {one_line(error)}"

    def add_backward(self, outputs: list[Tensor]) -> None:
        """Adds what the backward pass from these will run."""
        for node in Graph(outputs).inputs:
            backward = getattr(private.function_of(node), "backward", None)
            if isinstance(backward, FunctionType):
                self._add_code(backward.__code__, backward.__globals__)
            elif (state := private.rnn_dropout_state(node)) is not None:
                self.hidden_state[state.data_ptr()] = state

    def _add_code(self, code: CodeType, variables: dict[str, Any]) -> None:
        if id(code) in self.codes:
            return
        self.codes[id(code)] = code, variables
        traced = traced_code.behind(code)
        self.codes |= traced or {}
        if traced_code.is_compiled(code):
            self.runs_compiled_code = True
            self.is_complete &= traced is not None

    def parts_of(self, module: Module, error: BaseException | None) -> list[Module]:
        """The largest that it calls, leaving out those that were running when an error was raised."""
        failed = set()
        while error:
            frames_passed = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            failed |= {id(frame.f_locals["self"]) for frame in frames_passed if frame.f_code is MODULE_CALL}
            error = error.__cause__
        parts = dict(self._callees.get(id(module), {}))
        opened = {id(module)}
        while key := next((key for key in parts if key in failed - opened), None):
            opened.add(key)
            parts.update(self._callees.get(key, {}))
        return [part for key, part in parts.items() if key not in opened]

    @property
    def outside_effect(self) -> str | None:
        if Reseeding.matters and self.checkpoints:
            return "its checkpoints make cuDNN seed its dropout anew"
        if self._obstacle:
            return self._obstacle
        tritons = getattr(sys.modules.get("triton"), "__path__", ())
        harmless = (TORCH_FOLDER, *(folder + os.sep for folder in tritons))
        for name, file in self._builtins:
            if name in _OUTSIDE and not (file.startswith(harmless) or frames.is_probes(file)):
                return _OUTSIDE[name]
        names = (code.co_name for code in self._torchs_codes())
        return next((_TORCHS_OUTSIDE[name] for name in names if name in _TORCHS_OUTSIDE), None)

    @property
    def launches_graphs(self) -> bool:
        files = (code.co_filename for code in self._torchs_codes() if code.co_name in ("replay", "run"))
        return any(file.endswith(_GRAPHS_FILES) for file in files)

    @property
    def checkpoints(self) -> bool:
        return any(code.co_filename.endswith(_CHECKPOINTS_FILE) for code in self._torchs_codes())

    @property
    def attends(self) -> bool:
        return any(name == ATTENTION for name, _ in self._builtins)

    def _torchs_codes(self) -> list[CodeType]:
        return [code for code, _ in self.codes.values() if code.co_filename.startswith(TORCH_FOLDER)]

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            self._note(frame, event, argument)
        except Exception as error:
            self._give_up(error)

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if self._hook is not None:  # What the probe or the compiler does meanwhile is no part of the call.
            if event == "return" and frame is self._hook:
                self._hook = None
        elif event == "call" and (
            code is _RUN_A_HOOK or code.co_filename.endswith(private.COMPILERS_ENTRIES)
        ):
            self._hook = frame
        elif event == "call":
            self._add_code(code, frame.f_globals)
            if code is MODULE_CALL:
                module = frame.f_locals["self"]
                if self._running:
                    self._callees.setdefault(self._running[-1], {})[id(module)] = module
                self._running.append(id(module))
                Reseeding.matters |= has_cudnns_dropout(module, self.device)
                if torch.is_autocast_enabled(self.device.type):
                    self.autocast_types.add(torch.get_autocast_dtype(self.device.type))
            elif code.co_name == "checkpoint" and code.co_filename.endswith(_CHECKPOINTS_FILE):
                self.checkpointers.update(self._running[-1:])
        elif event == "c_call":
            self._builtins.add((argument.__name__, code.co_filename))
        elif event == "return" and code is MODULE_CALL:
            del self._running[-1:]

    never_compiled(_on_event, with_callees=True)
    never_compiled(_note, with_callees=True)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense and real, with no code of its own."""
    has_own_code = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or is_lazy(tensor)
    return tensor.layout is torch.strided and not (has_own_code or tensor.is_meta)


def _norms(tensors: list[Tensor]) -> list[float]:
    norms = [
        torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
        for tensor in tensors
        if tensor.itemsize > 1
    ]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).nan_to_num().tolist() if norms else []
