"""Loads the user's own workload, which a preset names as `file.py:function`."""

import importlib.util
import sys
from pathlib import Path

from gputui.config.schema import TrainingParams
from gputui.protocol.facts import Facts
from gputui.workloads.base import DTYPES, CannotRun, Context, Training, dtype_name


def build(params: TrainingParams, context: Context) -> Training:
    file, _, function = str(context.config.workload).rpartition(":")
    path = Path(file)
    sys.path.insert(0, str(path.parent))
    name = f"{path.stem}_workload" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise CannotRun("model", f"{file} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    training = getattr(module, function)(dict(context.config.params), context.device)
    if not isinstance(training, Training):
        raise CannotRun(
            "model", f"{function} returned {type(training).__name__}, not a gputui.workload.Training."
        )
    dtype = training.autocast or next(training.model.parameters()).dtype
    context.sender.facts(Facts(dtype=dtype_name(dtype) if dtype in DTYPES.values() else None))
    training.model.to(context.device)
    return training
