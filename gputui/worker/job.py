"""From a Config to a running workload."""

import importlib
import time

import msgspec
import torch

from gputui.config import machine
from gputui.config.model import Config
from gputui.config.schema import schema_of
from gputui.probe.clock import StepClock
from gputui.probe.device import describe
from gputui.probe.sender import Sender
from gputui.worker import devices, engines, training
from gputui.worker.ranks import Ranks
from gputui.workloads.base import CannotRun, Context, Measurement, Training


def run(config: Config, sender: Sender) -> int:
    """Returns the process's exit code."""
    try:
        return _run(config, sender)
    except CannotRun as error:
        sender.send("failure", kind=error.kind, message=str(error))
        return 1


def _run(config: Config, sender: Sender) -> int:
    ranks = Ranks.from_environment() if config.nproc else None
    device = devices.choose(config.device, ranks.local_rank if ranks else 0)
    sender.send("device", **describe(device), world_size=ranks.world_size if ranks else 1)
    if device.type == "cpu" and (warning := machine.ram_warning(config)):
        sender.notice("ram", warning)
    config = config.for_device(device.type)
    engines.check_available(config, device)
    if device.type == "cuda":
        # The default stream cannot be captured, and autograd ties each parameter to its first stream.
        torch.cuda.set_stream(torch.cuda.Stream(device))
    if ranks:
        ranks.join(config, device, sender)
    workload = _build(Context(device, sender, config))
    if isinstance(workload, Training):
        healthy = training.train(workload, config, device, sender, ranks)
        # After a NaN the other ranks may be waiting for this one, and a failure makes torchrun end them.
        return 0 if healthy or not ranks else 1
    _measure(workload, config.steps or 0, StepClock(sender, device, planned=config.steps))
    return 0


def _build(context: Context) -> Training | Measurement:
    schema, sender = schema_of(str(context.config.workload)), context.report
    params = msgspec.convert(context.config.params, schema.params)
    sender.stage("importing", "the workload")
    module = importlib.import_module(f"gputui.workloads.{schema.module}")
    sender.stage("loading", "the workload")
    torch.manual_seed(context.config.params["seed"])
    started = time.perf_counter()
    workload: Training | Measurement = module.build(params, context)
    torch.get_device_module(context.device).synchronize()
    if schema.kind != "card":
        sender.facts(model_load_s=time.perf_counter() - started)
    return workload


def _measure(workload: Measurement, steps: int, clock: StepClock) -> None:
    with torch.inference_mode():
        while clock.steps < steps and not clock.saw_non_finite:
            workload.step(clock)
            clock.ship()
            clock.collect(max_ahead=0)
    clock.close()
