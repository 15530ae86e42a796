"""The training loop of every preset."""

from contextlib import suppress
from functools import partial

import torch

from gputui.config.model import Config
from gputui.probe.clock import StepClock
from gputui.probe.sender import Sender
from gputui.worker import evidence, graphs
from gputui.worker.engines import Engine
from gputui.worker.ranks import Ranks
from gputui.worker.step import TrainingStep
from gputui.workloads.base import Batch, Training


def train(
    training: Training, config: Config, device: torch.device, sender: Sender, ranks: Ranks | None
) -> bool:
    """Says whether all numbers stayed finite."""

    def next_batch() -> Batch:
        batch = training.batch()
        tensors = [batch] if isinstance(batch, torch.Tensor) else batch
        if not (isinstance(tensors, list | tuple) and all(isinstance(t, torch.Tensor) for t in tensors)):
            raise TypeError("batch() must return a tensor, or a tuple or list of tensors")
        return tuple(tensor.to(device, non_blocking=True) for tensor in tensors)

    if ranks:
        step = TrainingStep(training, partial(ranks.replicate, unused_parameters=training.unused_parameters))
        torch.manual_seed(config.params["seed"] + ranks.rank)  # The same weights, but other data.
    else:
        step = TrainingStep(training)
    batch = next_batch()
    sender.facts(
        parameters=sum(weight.numel() for weight in training.model.parameters()),
        channels=dict(training.channels),
        items_per_step=training.items_per_step or (len(batch[0]) if batch and batch[0].dim() else None),
        flops_per_step=training.flops_per_step,
        item=training.item,
    )
    if config.checks.matches_cpu and device.type != "cpu" and not (ranks and ranks.rank):
        sender.stage("checking", "step 1 on the CPU, for reference")
        sender.facts(cpu_reference=evidence.cpu_reference(training, batch))
    initial_weights = evidence.sample_weights(training.model)

    steps = config.steps or 0
    engine = Engine(config, step, device, sender)
    clock = StepClock(sender, device, planned=steps)
    try:
        while clock.steps < steps and not clock.saw_non_finite:
            outputs = engine.run(next_batch() if clock.steps else batch, clock)
            clock.end_step(
                training.readings() | ({"warmup": 1} if clock.steps < engine.untimed_steps else {}), outputs
            )
            clock.ship()
            # The device always has the next step queued, and a graph is read before it runs again.
            clock.collect(max_ahead=graphs.COPIES - 1)
            if clock.steps == 1:
                changed = evidence.sample_weights(training.model) != initial_weights
                sender.facts(weights_changed_pct=100 * float(changed.float().mean()))
        clock.collect(max_ahead=0)
        clock.close()
    except BaseException:
        with suppress(RuntimeError):  # After a fault on the device, nothing more can be read from it.
            clock.collect(max_ahead=None if ranks else 0)  # A collective may never finish.
        raise
    if ranks and not clock.saw_non_finite:
        sender.facts(weights_digest=evidence.digest(training.model))
        ranks.leave()
    return not clock.saw_non_finite
