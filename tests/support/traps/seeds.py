"""Mixing traps by seed, training with and without speed-ups, and comparing what the two leave."""

import faulthandler
import gc
import io
import multiprocessing.forkserver
import os
import random
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from unittest import mock

import torch

from support.traps import in_loops, in_models  # noqa: F401 (They list their traps.)
from support.traps.scene import TRAPS, Scene

NAMED = ("replay", "no_checkpointing", "attention", "fused_optimizer")
TOLERANCE = 1e-4
"""Of a tensor's largest value, or of 1 if that is more."""
IN_TURN = 3
"""Each seed takes so many traps from a shuffled list in turn, so that few seeds meet nearly all."""
HUNG_AFTER_S = 90
PRELOADED = ["torch", "torch._dynamo"] + [
    f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "bert")
]


@dataclass
class Report:
    seed: int
    traps: list[str]
    problems: list[str] = field(default_factory=list)
    replays: int = 0
    said: list[str] = field(default_factory=list)

    def __str__(self):
        head = f"seed {self.seed} ({'by name' if names_for(self.seed) else 'auto'}, {self.replays} replays)"
        return "\n    ".join([f"{head}: {','.join(self.traps)}", *self.problems, *self.said])


def traps_of(seed):
    lap, place = divmod(IN_TURN * seed, len(TRAPS))
    order = random.Random(lap).sample(sorted(TRAPS), len(TRAPS))
    chosen, chance = [], random.Random(seed)
    for name in order[place : place + IN_TURN] + chance.sample(order, chance.choice([0, 1, 2])):
        if name not in chosen and all(TRAPS[name].goes_with(TRAPS[other]) for other in chosen):
            chosen.append(name)
    return chosen


def names_for(seed):
    """The speed-ups that a seed asks for. None means `auto`."""
    return () if seed % 4 == 3 else NAMED


def speed_up(seed):
    import gputui

    gputui.speed_up(*names_for(seed))


def train(seed, traps, device):
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scene = Scene(seed, traps, device)
        scene.train()
    return scene.outcome()


def gap(bare, other):
    """How far apart two values are, in units of the tolerance."""
    if not (isinstance(bare, torch.Tensor) and isinstance(other, torch.Tensor)):
        return 0 if type(bare) is type(other) and bare == other else torch.inf
    if (bare.shape, bare.dtype) != (other.shape, other.dtype):
        return torch.inf
    if not bare.is_floating_point() or not bare.numel():
        return 0 if bare.equal(other) else torch.inf
    # What overflowed may be infinite in one and not a number in the other.
    if not (bare.isfinite().all() or other.isfinite().all()):
        return 0
    size = bare.abs().max().clamp(min=1)
    return ((bare - other).abs().max() / size / TOLERANCE).nan_to_num(torch.inf, torch.inf).item()


def differences(bare, other):
    """The first few, in words. The number in a log's name is that of its entry."""
    found = [f"{name} is missing" for name in bare if name not in other]
    found += [f"{name} is new" for name in other if name not in bare]
    for name in bare:
        if name in other and (size := gap(bare[name], other[name])) > 1:
            plain = repr(bare[name])[:30], repr(other[name])[:30]
            how = f"by {size * TOLERANCE:.2g}" if size < torch.inf else "({} against {})".format(*plain)
            found.append(f"{name} differs {how}")
    return found if len(found) <= 5 else [*found[:3], f"... {len(found) - 4} more ...", found[-1]]


def try_seed(seed, device, turn_on=speed_up, traps=None):
    """Trains bare, calls `turn_on(seed)`, and trains again. The speed-ups stay on, so use a process once.

    It counts the replays of whatever `torch.cuda.CUDAGraph` is once `turn_on` has returned.
    """
    report = Report(seed, traps_of(seed) if traps is None else traps)
    bare = train(seed, report.traps, device)
    if unsteady := differences(bare, train(seed, report.traps, device)):
        report.problems = ["Two bare runs differ, so the fault is the test's:", *unsteady]
        return report
    gc.collect()

    def count(graph):
        report.replays += 1
        return replay(graph)

    with redirect_stderr(io.StringIO()) as errors:
        try:
            turn_on(seed)
            replay = torch.cuda.CUDAGraph.replay
            with mock.patch.object(torch.cuda.CUDAGraph, "replay", count):
                report.problems = differences(bare, train(seed, report.traps, device))
        except Exception:
            report.problems = traceback.format_exc(limit=-8).splitlines()
    report.said = [line for line in errors.getvalue().splitlines() if line.startswith("gputui: ")]
    return report


def prepare_a_fork():
    torch.set_num_threads(1)
    faulthandler.enable()
    faulthandler.dump_traceback_later(HUNG_AFTER_S, exit=True)


def try_seeds(cases, device, turn_on=speed_up, processes=12):
    """Yields the report of each case, which is a seed, or a seed and its traps.

    Each has a process of its own, forked from one that has made the imports and not started CUDA. So
    `turn_on` must be a function of a module that can be imported.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    # Or an import that asks whether there is a GPU would start CUDA, which no fork could then use.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        multiprocessing.forkserver.ensure_running()

    def in_a_fork(case):
        seed, traps = case if isinstance(case, tuple) else (case, traps_of(case))
        with ProcessPoolExecutor(1, context, initializer=prepare_a_fork) as pool:
            try:
                return pool.submit(try_seed, seed, device, turn_on, traps).result()
            except BrokenProcessPool:
                return Report(seed, traps, ["Its process crashed or hung: see stderr."])
            except Exception:
                return Report(seed, traps, ["The bare run raised:", *traceback.format_exc().splitlines()])

    with ThreadPoolExecutor(processes) as threads:
        yield from threads.map(in_a_fork, cases)
