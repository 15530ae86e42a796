"""From a Config to a running workload."""

import importlib
import time

import msgspec
import torch

from gputui.config import machine
from gputui.config.model import Config
from gputui.config.schema import WORKLOADS
from gputui.probe.device import describe
from gputui.probe.sender import Sender
from gputui.worker import devices, engines, training
from gputui.workloads.base import CannotRun, Context


def run(config: Config, sender: Sender) -> int:
    """Returns the process's exit code."""
    try:
        _run(config, sender)
    except CannotRun as error:
        sender.send("failure", kind=error.kind, message=str(error))
        return 1
    return 0


def _run(config: Config, sender: Sender) -> None:
    device = devices.choose(config.device)
    sender.send("device", **describe(device))
    if device.type == "cpu" and (warning := machine.ram_warning(config)):
        sender.notice("ram", warning)
    config = config.for_device(device.type)
    engines.check_available(config.params["engine"], device)
    if device.type == "cuda":
        # The default stream cannot be captured, and autograd ties each parameter to its first stream.
        torch.cuda.set_stream(torch.cuda.Stream(device))

    schema = WORKLOADS[str(config.workload)]
    params = msgspec.convert(config.params, schema.params)
    sender.stage("importing", "the workload")
    module = importlib.import_module(f"gputui.workloads.{schema.module}")
    sender.stage("loading", "the model")
    torch.manual_seed(params.seed)
    started = time.perf_counter()
    workload = module.build(params, Context(device, sender))
    torch.get_device_module(device).synchronize()
    sender.facts(model_load_s=time.perf_counter() - started)
    training.train(workload, config, device, sender)
