"""compile: a model's training calls go through torch.compile, which fuses its small kernels."""

from __future__ import annotations

import os
import shutil
from importlib.util import find_spec

import torch

from gputui.speedups.forward_wrapper import ForwardWrapper


def why_not(wrapper: ForwardWrapper) -> str | None:
    return "the script already uses it" if wrapper.script_compiles else why_it_cannot_compile(wrapper)


def why_it_cannot_compile(wrapper: ForwardWrapper) -> str | None:
    if isinstance(wrapper.model, torch.jit.ScriptModule):
        return "the model is TorchScript"
    if wrapper.device_type == "cuda":
        return None if find_spec("triton") else "Triton is not installed"
    if wrapper.device_type == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++"))):
        return "there is no C++ compiler"
    return None


def apply(wrapper: ForwardWrapper) -> None:
    if not wrapper.is_compiled_here:  # cuda_graphs has done it.
        wrapper.fast = torch.compile(wrapper.uncompiled()[0])
