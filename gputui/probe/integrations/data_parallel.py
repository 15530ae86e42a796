"""DDP and FSDP. The ranks that one of them spans each train on samples of their own."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from gputui.probe.patches import call_after, compiling, loop, report, wrap
from gputui.probe.watcher import watcher


def hook_ddp(module: ModuleType) -> None:
    call_after(module.DistributedDataParallel, "__init__", _ddp_made)
    if hasattr(module.DistributedDataParallel, "_pre_forward"):
        wrap(module.DistributedDataParallel, "_pre_forward", _before_forward)


def hook_fsdp(module: ModuleType) -> None:
    call_after(module.FullyShardedDataParallel, "__init__", _fsdp_made)


def hook_fully_shard(module: ModuleType) -> None:
    if hasattr(module, "DataParallelMeshInfo"):
        call_after(module.DataParallelMeshInfo, "__init__", _mesh_chosen)
        for subclass in ("FSDPMeshInfo", "DDPMeshInfo", "HSDPMeshInfo"):
            if hasattr(module, subclass):
                call_after(getattr(module, subclass), "__init__", _mesh_chosen)


def _ddp_made(model: Any) -> None:
    loop.figures.layout.averages_over(model.process_group.size())


def _before_forward(original: Any) -> Any:
    def before_forward(self: Any, /, *arguments: Any, **options: Any) -> Any:
        if not compiling() and not (watcher.shortcut or watcher.capturing):
            report(loop.inspector.model_called, (arguments, options))
        return original(self, *arguments, **options)

    return before_forward


def _fsdp_made(model: Any) -> None:
    loop.figures.layout.is_sharded = True
    across_nodes = getattr(model, "_inter_node_pg", None)
    loop.figures.layout.averages_over(model.world_size * (across_nodes.size() if across_nodes else 1))
    if model.sharding_strategy.name != "NO_SHARD":
        loop.figures.layout.holds_all_weights = False


def _mesh_chosen(info: Any) -> None:
    loop.figures.layout.is_sharded = True
    loop.figures.layout.averages_over(info.mesh.size())
