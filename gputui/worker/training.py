"""The training loop of every preset."""

from contextlib import suppress

import torch

from gputui.config.model import Config
from gputui.probe.clock import StepClock
from gputui.probe.sender import Sender
from gputui.worker import evidence, graphs
from gputui.worker.engines import Engine
from gputui.worker.step import TrainingStep
from gputui.workloads.base import Training


def train(training: Training, config: Config, device: torch.device, sender: Sender) -> None:
    sender.facts(
        parameters=sum(weight.numel() for weight in training.model.parameters()),
        channels=dict(training.channels),
        items_per_step=training.items_per_step,
        item=training.item,
    )
    batch = training.batch()
    if config.checks.matches_cpu and device.type != "cpu":
        sender.stage("checking", "step 1 on the CPU, for reference")
        sender.facts(cpu_reference=evidence.cpu_reference(training, batch))
    initial_weights = evidence.sample_weights(training.model)

    steps = config.steps or 0
    engine = Engine(config.params["engine"], TrainingStep(training), steps, device, sender)
    clock = StepClock(sender, device)
    try:
        while clock.steps < steps and not clock.saw_non_finite:
            outputs = engine.run(training.batch() if clock.steps else batch, clock)
            clock.end_step({"warmup": 1} if clock.steps < engine.untimed_steps else {}, outputs)
            clock.ship()
            # The device always has the next step queued, and a graph is read before it runs again.
            clock.collect(max_ahead=graphs.COPIES - 1)
            if clock.steps == 1:
                changed = evidence.sample_weights(training.model) != initial_weights
                sender.facts(weights_changed_pct=100 * float(changed.float().mean()))
        clock.collect(max_ahead=0)
    except BaseException:
        with suppress(RuntimeError):  # After a fault on the device, nothing more can be read from it.
            clock.collect(max_ahead=0)
        raise
