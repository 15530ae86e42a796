"""A stand-in for CUDA graphs on the CPU, so that `replay` can be tested with no GPU.

Like the real ones, a graph repeats the operations that it has seen, on the same memory, and runs no Python of
the model's. Reading a tensor's value breaks the capture.
"""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gputui.capture.graphs import GraphPool
from gputui.protocol.speedups import SpeedUp
from gputui.speedups.replay import call_kind
from support.traps import seeds

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
WRITES_NOTHING = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class HostGraph(TorchDispatchMode):
    replays = 0
    is_capturing = False

    @classmethod
    def ignore_compile_internals(cls):
        """Otherwise Dynamo would run a compiled function eagerly, from its first capture on."""
        return True

    def __init__(self):
        super().__init__()
        self.operations = []
        self.overwritten = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, function.overloadpacket
        picks = packet is aten.index and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if packet in WAITS or picks:
            raise RuntimeError("operation not permitted when stream is capturing")
        for place, argument in enumerate(function._schema.arguments):
            if (argument.alias_info and argument.alias_info.is_write) or "running_" in argument.name:
                written = args[place] if place < len(args) else kwargs.get(argument.name)
                self.overwritten += [
                    (t.data, t.detach().clone()) for t in tree_leaves(written) if t is not None
                ]
        result = function(*args, **kwargs)
        if packet in WRITES_NOTHING:
            result.zero_()
        elif not (
            function.is_view or torch.Tag.inplace_view in function.tags or function.namespace == "profiler"
        ):
            held = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs, result))
            self.operations.append((function, torch.is_grad_enabled(), *held))
        return result

    def replay(self):
        HostGraph.replays += 1
        with torch.autocast("cpu", enabled=False):
            for function, had_grad, args, kwargs, held in self.operations:
                with torch.set_grad_enabled(had_grad):  # oneDNN's LSTM keeps a workspace only then.
                    results = function(*args, **kwargs)
                for own, result in zip(tree_leaves(held), tree_leaves(results), strict=True):
                    if isinstance(result, torch.Tensor) and own.data_ptr() != result.data_ptr():
                        own.copy_(result)


def capture(pool, function):
    graph, random_state = HostGraph(), torch.get_rng_state()
    HostGraph.is_capturing = True
    try:
        with graph, mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
            return graph, function()
    finally:
        HostGraph.is_capturing = False
        torch.set_rng_state(random_state)
        for tensor, values in reversed(graph.overwritten):
            tensor.copy_(values)


def use_host_graphs(setattr=setattr):
    """Pass monkeypatch.setattr to have it undone."""
    setattr(GraphPool, "device_type", "cpu")
    setattr(GraphPool, "__init__", lambda pool, device: vars(pool).update(device=device, size_bytes=0))
    setattr(GraphPool, "capture", capture)
    setattr(GraphPool, "lend", lambda pool, tensor: tensor.data)
    setattr(call_kind.CallKind, "why_no_gain", lambda kind, **_: None)  # That depends on the machine's speed.
    setattr(torch.cuda, "CUDAGraph", HostGraph)
    setattr(HostGraph, "replays", 0)


def speed_up_on_the_host(seed):
    """For support.traps, in a process of its own."""
    use_host_graphs()
    seeds.speed_up(seed)


def bare_and_replayed(apply, run):
    torch.manual_seed(0)
    bare = run()
    apply(SpeedUp.REPLAY)
    torch.manual_seed(0)
    return bare, run()
