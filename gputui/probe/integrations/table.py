"""Which integration is hooked in when a script imports which module."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from gputui.probe.integrations import (
    checkpoints,
    data_parallel,
    deepspeed,
    dynamo,
    lightning,
    mlflow,
    pipelining,
    schedulers,
    tensorboard,
    trainer,
    wandb,
)
from gputui.probe.patches import optional

BY_MODULE: dict[str, Callable[[ModuleType], None]] = {
    "torch._dynamo.eval_frame": dynamo.hook_compile,
    "torch._dynamo.output_graph": dynamo.hook_tracing,
    "torch.nn.parallel.distributed": data_parallel.hook_ddp,
    "torch.distributed.fsdp.fully_sharded_data_parallel": data_parallel.hook_fsdp,
    "torch.distributed.fsdp._fully_shard._fsdp_common": data_parallel.hook_fully_shard,
    "torch.distributed._composable.fsdp._fsdp_common": data_parallel.hook_fully_shard,
    "torch.distributed.pipelining.schedules": pipelining.hook,
    "deepspeed.runtime.engine": deepspeed.hook,
    "torch.serialization": optional(checkpoints.hook_torch),
    "torch.distributed.checkpoint.state_dict_saver": optional(checkpoints.hook_distributed),
    "safetensors.torch": optional(checkpoints.hook_safetensors),
    "torch.optim.lr_scheduler": optional(schedulers.hook),
    "transformers.trainer": optional(trainer.hook),
    "lightning.pytorch.trainer.trainer": optional(lightning.hook),
    "pytorch_lightning.trainer.trainer": optional(lightning.hook),
    "torch.utils.tensorboard.writer": optional(tensorboard.hook),
    "tensorboardX.writer": optional(tensorboard.hook),
    "wandb.sdk.wandb_run": optional(wandb.hook),
    "wandb.sdk.lib.noop_run": optional(wandb.hook_disabled),
    "mlflow.tracking.client": optional(mlflow.hook),
}
