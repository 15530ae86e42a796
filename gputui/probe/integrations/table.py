"""Which integration is hooked in when a script imports which module."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from gputui.probe.integrations import data_parallel, deepspeed, dynamo, pipelining

BY_MODULE: dict[str, Callable[[ModuleType], None]] = {
    "torch._dynamo.eval_frame": dynamo.hook_compile,
    "torch._dynamo.output_graph": dynamo.hook_tracing,
    "torch.nn.parallel.distributed": data_parallel.hook_ddp,
    "torch.distributed.fsdp.fully_sharded_data_parallel": data_parallel.hook_fsdp,
    "torch.distributed.fsdp._fully_shard._fsdp_common": data_parallel.hook_fully_shard,
    "torch.distributed._composable.fsdp._fsdp_common": data_parallel.hook_fully_shard,
    "torch.distributed.pipelining.schedules": pipelining.hook,
    "deepspeed.runtime.engine": deepspeed.hook,
}
