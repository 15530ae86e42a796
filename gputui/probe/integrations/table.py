"""Which integration is hooked in when a script imports which module."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

from gputui.probe.core.loop import Loop
from gputui.probe.integrations import (
    checkpoints,
    deepspeed,
    distributed,
    dynamo,
    lightning,
    mlflow,
    tensorboard,
    trainer,
    wandb,
)
from gputui.probe.integrations.base import Probe
from gputui.torch_private.core import DYNAMO_ENTRY, DYNAMO_TRACER, FSDP2_MODULES

Hook = Callable[[Probe, ModuleType], None]

NEEDED: dict[str, Hook] = {
    DYNAMO_ENTRY: dynamo.hook_compile,
    DYNAMO_TRACER: dynamo.hook_tracing,
    "torch.nn.parallel.distributed": distributed.hook_ddp,
    "torch.distributed.fsdp.fully_sharded_data_parallel": distributed.hook_fsdp,
    **dict.fromkeys(FSDP2_MODULES, distributed.hook_fully_shard),
    "torch.distributed.pipelining.schedules": distributed.hook_pipelines,
    "deepspeed.runtime.engine": deepspeed.hook,
}
"""Steps or losses would be wrong without these, so an error in one turns the probe off."""

OPTIONAL: dict[str, Hook] = {
    "torch.serialization": checkpoints.hook_torch,
    "torch.distributed.checkpoint.state_dict_saver": checkpoints.hook_distributed,
    "safetensors.torch": checkpoints.hook_safetensors,
    "transformers.trainer": trainer.hook,
    "lightning.pytorch.trainer.trainer": lightning.hook,
    "pytorch_lightning.trainer.trainer": lightning.hook,
    "torch.utils.tensorboard.writer": tensorboard.hook,
    "tensorboardX.writer": tensorboard.hook,
    "wandb.sdk.wandb_run": wandb.hook,
    "wandb.sdk.wandb_init": wandb.hook_init,
    "wandb.sdk.lib.noop_run": wandb.hook_disabled,
    "mlflow.tracking.client": mlflow.hook,
}
"""An error in one of these gives only a notice."""


def install(loop: Loop) -> None:
    for hooks, patches in ((NEEDED, loop.patches), (OPTIONAL, loop.optional_patches)):
        for module, hook in hooks.items():
            patches.when_imported(module, partial(hook, Probe(loop, patches)))
