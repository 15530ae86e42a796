"""compile: a model's training calls go through torch.compile, which fuses its small kernels."""

from __future__ import annotations

import os
import shutil
from importlib.util import find_spec

import torch

from gputui.probe.speedups.lines import ModelLines
from gputui.probe.speedups.route import Route


def why_not(route: Route) -> str | None:
    return "the script already uses it" if route.script_compiles else why_it_cannot_compile(route)


def why_it_cannot_compile(route: Route) -> str | None:
    if isinstance(route.model, torch.jit.ScriptModule):
        return "the model is TorchScript"
    if route.device_type == "cuda":
        return None if find_spec("triton") else "Triton is not installed"
    if route.device_type == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++"))):
        return "there is no C++ compiler"
    return None


def apply(route: Route) -> None:
    if not route.is_compiled_here:  # cuda_graphs has done it.
        route.fast = torch.compile(route.uncompiled()[0])


def by_hand(route: Route) -> ModelLines:
    if route.is_compiled_here:
        return ModelLines()
    return ModelLines(setup=[f"fast = torch.compile({route.uncompiled()[1]})"])
