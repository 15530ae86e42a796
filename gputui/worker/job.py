"""Runs a Config in the worker: takes the device, builds the workload, and trains or benchmarks it."""

import importlib
import time

import msgspec
import torch

from gputui.config.run_config import Config
from gputui.config.schema import schema_of
from gputui.hardware import host
from gputui.probe.core.steps.clock import StepClock
from gputui.probe.observers.profiling.schedule import ProfileSchedule, start_whole_run_tool
from gputui.probe.transport.failure import Description
from gputui.probe.transport.sender import Sender
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.requests import WHOLE_RUN_KINDS
from gputui.protocol.stages import StageName
from gputui.torch_tools import memory
from gputui.torch_tools.device import describe
from gputui.worker import devices, engines, imports, training
from gputui.worker.ranks import Ranks
from gputui.workloads.base import Benchmark, CannotRun, Context, Training


def run(config: Config, sender: Sender) -> int:
    """Runs the workload, and returns the process's exit code."""
    try:
        return _run(config, sender)
    except CannotRun as error:
        sender.failure(Description(error.kind, str(error)))
        return 1


def _run(config: Config, sender: Sender) -> int:
    ranks = Ranks.from_environment() if config.nproc else None
    device = devices.choose(config.device, ranks.local_rank if ranks else 0)
    sender.send("device", **describe(device), world_size=ranks.world_size if ranks else 1)
    if device.type == "cpu" and (warning := host.ram_warning(config.cpu_ram_gb)):
        sender.notice(Topic.LOW_RAM, warning)
    config = config.for_device(device.type)
    engines.check_available(config, device)
    if device.type == "cuda":
        # The default stream cannot be captured, and autograd ties each parameter to its first stream.
        torch.cuda.set_stream(torch.cuda.Stream(device))
        memory.report_shortages(sender.send)
    if config.profile.kind in WHOLE_RUN_KINDS:
        start_whole_run_tool(sender.send)
    if ranks:
        ranks.join(config, device, sender)
    workload = _build(Context(device, sender, config))
    if isinstance(workload, Training):
        healthy = training.train(workload, config, device, sender, ranks)
        # After a NaN the other ranks may be waiting for this one, and a failure makes torchrun end them.
        return 0 if healthy or not ranks else 1
    if device.type != "cpu" and config.traits.loads_a_model:
        sender.facts(memory.held_facts(device))
    profiler = ProfileSchedule(sender, device, planned=config.steps)
    clock = StepClock(sender, device, also_finite=config.traits.also_finite, profiler=profiler)
    _benchmark(workload, config.steps or 0, clock)
    if ranks:
        ranks.leave()
    return 0


def _build(context: Context) -> Training | Benchmark:
    schema, sender = schema_of(str(context.config.workload)), context.sender
    params = msgspec.convert(context.config.params, schema.params)
    sender.stage(StageName.IMPORTING, "the workload")
    if schema.needs_transformers:
        imports.import_transformers()
    if schema.traits.has_engines:
        imports.import_for_optimizers()
    module = importlib.import_module(f"gputui.workloads.{schema.module}")
    sender.stage(StageName.LOADING, "the workload")
    torch.manual_seed(context.config.params["seed"])
    started = time.perf_counter()
    workload: Training | Benchmark = module.build(params, context)
    torch.get_device_module(context.device).synchronize()
    if schema.traits.loads_a_model:
        sender.facts(Facts(model_load_s=time.perf_counter() - started))
    return workload


def _benchmark(workload: Benchmark, steps: int, clock: StepClock) -> None:
    with torch.inference_mode():
        while clock.steps < steps and not clock.saw_non_finite:
            workload.step(clock)
            clock.start_copy()
            clock.send_arrived(max_ahead=0)
    clock.close()
