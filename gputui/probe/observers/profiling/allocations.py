"""`--profile memory`: the modules and the lines that hold a card's memory.

torch records the stack of every allocation, which gives the lines. A stack does not tell one layer from the
next. So the count of allocations is noted as each module starts and ends, and places a block in its module.
"""

from __future__ import annotations

import pickle
from bisect import bisect_left
from collections import Counter, deque
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from gputui.probe.observers.profiling.torch_tool import WholeRunTool, is_model_code
from gputui.probe.transport.sender import Send
from gputui.protocol.failures import one_line
from gputui.protocol.frames import Frame
from gputui.protocol.requests import ProfileOptions
from gputui.protocol.series import Phase
from gputui.torch_private import profiling as private
from gputui.torch_tools import memory
from gputui.torch_tools.modules import Models
from gputui.torch_tools.process import rank_and_size

_MOST_EVENTS = 100_000
_MOST_ROWS = 30
_TYPICAL_STEP = 2
"""By then the optimizer has made its state."""
_NO_MODULE, _NO_LINE = "outside any module", "the backward pass"


class Allocations(WholeRunTool):
    kind = "memory"

    def __init__(self, options: ProfileOptions, send: Send) -> None:
        super().__init__(options, send)
        self._inside: list[int] = []
        """The ids of the modules that are running, the innermost last."""
        self._marks: deque[tuple[int, int, int | None]] = deque(maxlen=_MOST_EVENTS)
        """A card, the count of its allocations, and the module that makes those that follow."""
        self._hooks: list[RemovableHandle] = []
        self._has_answered = False
        private.when_cuda_starts(self._start)
        memory.when_it_runs_out(lambda index, _: self._take(index, out_of_memory=True))

    def begin(self, phase: str) -> None:
        # All the activations are there when the backward pass begins.
        if phase == Phase.BACKWARD and self.step >= _TYPICAL_STEP and not self._has_answered:
            self._take(out_of_memory=False)

    def run_ends(self) -> None:
        if self._has_answered:
            return
        if self._hooks:
            self._take(out_of_memory=False)
        else:
            self._say_why_not("it needs a CUDA device")

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _start(self) -> None:
        try:
            private.record_allocations(_MOST_EVENTS)
        except Exception as error:
            self._say_why_not(one_line(error))
            return
        self._hooks = [
            register_module_forward_pre_hook(self._entered),
            register_module_forward_hook(self._left, always_call=True),
        ]

    def _entered(self, module: torch.nn.Module, inputs: object) -> None:
        if not torch.compiler.is_compiling():
            self._inside.append(id(module))
            self._mark()

    def _left(self, module: torch.nn.Module, inputs: object, output: object) -> None:
        if not torch.compiler.is_compiling() and id(module) in self._inside:
            while self._inside.pop() != id(module):
                pass
            self._mark()

    def _mark(self) -> None:
        index = torch.cuda.current_device()
        self._marks.append((index, _allocations(index), self._inside[-1] if self._inside else None))

    def _take(self, index: int | None = None, *, out_of_memory: bool) -> None:
        if not self._hooks:
            return
        self._has_answered = True
        try:
            index = torch.cuda.current_device() if index is None else index
            count, snapshot = _allocations(index), private.memory_snapshot()
            moment = "oom" if out_of_memory else f"step{self.step}"
            name = f"memory-{moment}-rank{rank_and_size()[0]}.pickle"
            with open(self._path(name), "wb") as file:
                pickle.dump(snapshot, file)
            by_module, by_line = self._holders(snapshot, index, count)
        except Exception as error:
            self._say_why_not(one_line(error))
            return
        self._send(
            "profile",
            kind=self.kind,
            first_step=self.step,
            steps=1,
            modules_gb=dict(by_module.most_common(_MOST_ROWS)),
            lines_gb=dict(by_line.most_common(_MOST_ROWS)),
            at_oom=out_of_memory,
            files=[name],
        )

    def _holders(self, snapshot: dict[str, Any], index: int, count: int) -> tuple[Counter[str], Counter[str]]:
        """The GB that each module holds, with its weights and their state, and that each line allocated."""
        models, held = Models(), memory.held_storages(torch.device("cuda", index))
        made_in = self._modules_by_address(snapshot["device_traces"][index], index, count)
        by_module: Counter[str] = Counter()
        by_line: Counter[str] = Counter()
        for segment in snapshot["segments"]:
            for block in segment["blocks"] if segment["device"] == index else ():
                if block["state"] == "active_allocated":
                    address, size_gb = block["address"], block["size"] / 1e9
                    module = (
                        id(models.owner(held[address].weight)) if address in held else made_in.get(address)
                    )
                    by_module[models.name(module or 0) or _NO_MODULE] += size_gb
                    by_line[_line_of(block["frames"])] += size_gb
        return by_module, by_line

    def _modules_by_address(self, events: list[Any], index: int, count: int) -> dict[int, int | None]:
        """The module in which each address was last allocated. `count` is that of all allocations so far."""
        marks = [mark for mark in list(self._marks) if mark[0] == index]
        counts = [mark[1] for mark in marks]
        addresses = [event["addr"] for event in events if event["action"] == "alloc"]
        found = {}
        for number, address in enumerate(addresses, count - len(addresses) + 1):
            earlier = bisect_left(counts, number)
            found[address] = marks[earlier - 1][2] if earlier else None
        return found

    def _say_why_not(self, why: str) -> None:
        self._has_answered = True
        super()._say_why_not(why)


def _allocations(index: int) -> int:
    return int(torch.cuda.memory_stats_as_nested_dict(index)["allocation"]["all"]["allocated"])


def _line_of(stack: list[dict[str, Any]]) -> str:
    """`stack` runs from the innermost frame out. torch's own threads have none."""
    frame = next((frame for frame in stack if is_model_code(frame["filename"])), None)
    return Frame(frame["filename"], frame["line"]).short if frame else _NO_LINE
