"""The training loop of every preset, and the untimed measurements that its checks need."""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gputui.config.run_config import Config
from gputui.probe.core.steps.clock import StepClock
from gputui.probe.observers.profiling.schedule import ProfileSchedule
from gputui.probe.transport.sender import Sender
from gputui.protocol.facts import Facts
from gputui.protocol.series import StepSeries
from gputui.protocol.stages import StageName
from gputui.torch_tools import memory
from gputui.worker.captured_step import GRAPH_COPIES
from gputui.worker.engines import Engine
from gputui.worker.ranks import Ranks
from gputui.worker.step import Objective, TrainingStep, column_for
from gputui.workloads.base import Batch, Training, dtype_name

_SHORT_PASS = 1e11
"""In weights times tokens. Beside step 1, a longer pass on a few cores would look like a stall."""

_SAMPLED_WEIGHTS = 1_000_000


def train(
    training: Training, config: Config, device: torch.device, sender: Sender, ranks: Ranks | None
) -> bool:
    """Runs all the steps, or those up to the first NaN. Returns whether all stayed finite."""

    def next_batch() -> Batch:
        batch = training.batch()
        tensors = [batch] if isinstance(batch, Tensor) else batch
        if not (isinstance(tensors, list | tuple) and all(isinstance(item, Tensor) for item in tensors)):
            raise TypeError("batch() must return a tensor, or a tuple or list of tensors")
        return tuple(tensor.to(device, non_blocking=True) for tensor in tensors)

    if ranks:
        step = TrainingStep(
            training, partial(DistributedDataParallel, find_unused_parameters=training.unused_parameters)
        )
        torch.manual_seed(config.params["seed"] + ranks.rank)  # The same weights, but other data.
    else:
        step = TrainingStep(training)
    batch, weights = next_batch(), list(training.model.parameters())
    sender.facts(
        Facts(
            parameters=sum(weight.numel() for weight in weights if weight.requires_grad),
            total_parameters=sum(weight.numel() for weight in weights),
            channels={column_for(name): weight for name, weight in training.channels.items()},
            items_per_step=training.items_per_step or (len(batch[0]) if batch and batch[0].dim() else None),
            flops_per_step=training.flops_per_step,
            item=training.item,
            weights_dtype=weights_dtype(training.model),
        )
    )
    reference = None
    if config.checks.matches_cpu and device.type != "cpu" and not (ranks and ranks.rank):
        reference = _start_the_cpu_reference(training, batch, config, sender)
    initial_weights = sample_weights(training.model)

    if device.type != "cpu":
        _measure_memory_at_the_first_update(training.optimizer, device, sender)

    steps = config.steps or 0
    engine = Engine(config, step, device, sender, ranks)
    profiler = ProfileSchedule(sender, device, planned=steps)
    clock = StepClock(sender, device, also_finite=config.traits.also_finite, profiler=profiler)
    try:
        while clock.steps < steps and not clock.saw_non_finite:
            outputs = engine.run(next_batch() if clock.steps else batch, clock)
            values = {column_for(name): value for name, value in training.readings().items()}
            if clock.steps < engine.untimed_steps:
                values[StepSeries.WARMUP] = 1
            clock.end_step(values, outputs)
            clock.start_copy()
            # The device always has the next step queued, and a graph is read before it runs again.
            clock.send_arrived(max_ahead=GRAPH_COPIES - 1)
            if clock.steps == 1:
                changed = sample_weights(training.model) != initial_weights
                sender.facts(Facts(weights_changed_pct=100 * float(changed.float().mean())))
                if reference:
                    sender.facts(Facts(cpu_reference=reference.result()))
        clock.send_arrived(max_ahead=0)
        clock.close()
    except BaseException:
        with suppress(RuntimeError):  # After a fault on the device, nothing more can be read from it.
            clock.send_arrived(max_ahead=None if ranks else 0)  # A collective may never finish.
        raise
    if ranks and not clock.saw_non_finite:
        sender.facts(Facts(weights_digest=weights_digest(training.model)))
        ranks.leave()
    return not clock.saw_non_finite


def _start_the_cpu_reference(
    training: Training, batch: Batch, config: Config, sender: Sender
) -> Future[dict[str, float]]:
    """Starts the CPU's forward pass. A short one runs beside step 1, which is not timed."""
    sender.stage(StageName.CHECKING, "step 1 on the CPU, for reference")
    pool = ThreadPoolExecutor(1)
    reference = pool.submit(cpu_reference(training, batch))
    work = sum(weight.numel() for weight in training.model.parameters()) * (training.items_per_step or 1)
    # The compiler and the profilers hook every module, and a user's loss may not bear two threads.
    hooks_modules = config.params["engine"] == "compile" or config.profile.kind is not None
    pool.shutdown(wait=work > _SHORT_PASS or hooks_modules or not config.has_built_in_workload)
    return reference


def _measure_memory_at_the_first_update(
    optimizer: torch.optim.Optimizer, device: torch.device, sender: Sender
) -> None:
    """Only then are the gradients and the optimizer's state both there, and in no captured graph."""

    @cache
    def measure_once() -> None:
        sender.facts(memory.held_facts(device))

    optimizer.register_step_post_hook(lambda *_: measure_once())


def cpu_reference(training: Training, batch: Batch) -> Callable[[], dict[str, float]]:
    """Copies the model to the CPU. Returns a function that gives the copy's losses in fp32.

    That function never touches the device or the model itself.
    """
    # Told what each tensor's copy is, deepcopy takes no second copy on the device.
    copies: dict[int, Tensor] = {id(buffer): _on_cpu(buffer) for buffer in training.model.buffers()}
    copies |= {id(weight): nn.Parameter(_on_cpu(weight)) for weight in training.model.parameters()}
    objective = Objective(copy.deepcopy(training.model, copies), training.cpu_loss or training.loss)
    inputs = [tensor.float() if tensor.is_floating_point() else tensor for tensor in map(_on_cpu, batch)]

    @torch.no_grad()
    def losses() -> dict[str, float]:
        return {column_for(name): float(value) for name, value in objective.float()(*inputs).items()}

    return losses


def _on_cpu(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or not tensor.is_floating_point():
        return tensor.detach().to("cpu", copy=True)
    # A copy into fresh memory spends most of its time on page faults, on one core. Zeroing uses all cores.
    return torch.zeros_like(tensor, device="cpu").copy_(tensor.detach())


def sample_weights(model: nn.Module) -> Tensor:
    """An even sample of the trained weights, to tell how many of them an update changes."""
    weights = [weight.detach() for weight in model.parameters() if weight.requires_grad]
    # An odd stride does not stay in one column of a matrix.
    stride = (sum(weight.numel() for weight in weights) // _SAMPLED_WEIGHTS) | 1
    return torch.cat([weight.flatten()[::stride].float() for weight in weights]).cpu()


def weights_dtype(model: nn.Module) -> str | None:
    """The name of the dtype that most of the trained weights are kept in."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if weight.requires_grad:
            sizes[weight.dtype] += weight.numel()
    return dtype_name(sizes.most_common(1)[0][0]) if sizes else None


def weights_digest(model: nn.Module) -> str:
    """A SHA-256 of all the weights, to compare replicas."""
    hashed = hashlib.sha256()
    for weight in model.parameters():
        hashed.update(weight.detach().flatten().cpu().view(torch.uint8).numpy().data)
    return hashed.hexdigest()
