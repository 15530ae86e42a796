"""Things that a script does between two steps, and which must work the same bare and watched."""

import contextlib
import gc
import os
import pickle
import sys
import threading
import warnings
import weakref

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

device = sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 1)).to(device)
optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 4, device=device)


def step(model=model, optimizer=optimizer):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def global_hooks():
    return len(torch.nn.modules.module._global_forward_pre_hooks)


def pickled():
    return [pickle.dumps(function) for function in (os._exit, torch.compile, torch.autograd.backward)]


def threads():
    return [thread.name for thread in threading.enumerate()]


def dispatched():
    operators = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            operators.append(str(operator))
            return operator(*arguments, **(options or {}))

    with Listing():
        step()
    return operators


def traced_with_its_backward_pass():
    def gradient(values):
        values.square().sum().backward()
        return values.grad

    return make_fx(gradient)(x.clone().requires_grad_()).code


def backward_in_a_script(values: torch.Tensor):
    torch.autograd.backward([values.sum()])


def scripted():
    return torch.jit.script(backward_in_a_script).code


def per_sample_gradients():
    return torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x).tolist()


def trials():
    for mode in (FakeTensorMode(), torch.device("meta")):
        with mode:
            outline = torch.nn.Linear(4, 1)
            updater = torch.optim.SGD(outline.parameters(), 0.01)
            for _ in range(3):
                outline(torch.randn(8, 4)).sum().backward()
                updater.step()


def freed_after_an_error_in_its_update():
    other = torch.nn.Linear(4, 1).to(device)
    updater = torch.optim.SGD(other.parameters(), 0.01)
    step(other, updater)
    with contextlib.suppress(ZeroDivisionError):
        updater.step(lambda: 1 / 0)
    references = weakref.ref(other.weight), weakref.ref(updater)
    del other, updater
    gc.collect()
    return [reference() is None for reference in references]


def exported():
    return len(torch.export.export(model, (x,), strict=True).graph.nodes)


def compiled():
    return torch.compile(model, backend="eager", fullgraph=True)(x).tolist()


def compiled_forward_for_many_steps():
    forward = torch.compile(model, backend="eager")
    for _ in range(60):
        step(forward)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


for function in (
    global_hooks,
    pickled,
    threads,
    dispatched,
    traced_with_its_backward_pass,
    scripted,
    per_sample_gradients,
    trials,
    freed_after_an_error_in_its_update,
    exported,
    compiled,
    compiled_forward_for_many_steps,
):
    step()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        result = function()
    print(">>", function.__name__, repr(result), sorted({str(warning.message)[:60] for warning in warned}))
print(">>", model[0].weight.tolist())
