"""DDP, FSDP and pipelines: how a job's ranks divide the samples and the model among them."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from gputui.probe.integrations.base import Probe
from gputui.torch_private import core as private
from gputui.torch_tools.patching import AnyFunction, HookedCall


def hook_ddp(probe: Probe, module: ModuleType) -> None:
    def made(call: HookedCall) -> None:
        probe.layout.averages_over(call.instance.process_group.size())

    probe.patches.listen(module.DistributedDataParallel, "__init__", after=made)


def hook_fsdp(probe: Probe, module: ModuleType) -> None:
    def made(call: HookedCall) -> None:
        model, layout = call.instance, probe.layout
        layout.is_sharded = True
        across_nodes = private.group_across_nodes(model)
        layout.averages_over(model.world_size * (across_nodes.size() if across_nodes else 1))
        if model.sharding_strategy.name != "NO_SHARD":
            layout.holds_all_weights = False

    probe.patches.listen(module.FullyShardedDataParallel, "__init__", after=made)


def hook_fully_shard(probe: Probe, module: ModuleType) -> None:
    def mesh_chosen(call: HookedCall) -> None:
        probe.layout.is_sharded = True
        probe.layout.averages_over(call.instance.mesh.size())

    for name in ("DataParallelMeshInfo", "FSDPMeshInfo", "DDPMeshInfo", "HSDPMeshInfo"):
        if hasattr(module, name):
            probe.patches.listen(getattr(module, name), "__init__", after=mesh_chosen)


def hook_pipelines(probe: Probe, module: ModuleType) -> None:
    """Only the last stage has a loss, once for each microbatch."""
    losses = probe.loop.losses

    def wrap_step(original: AnyFunction) -> AnyFunction:
        def step(self: object, *arguments: Any, **options: Any) -> Any:
            probe.patches.run(_pipeline_step_starts, probe, self)
            try:
                return original(self, *arguments, **options)
            finally:
                losses.microbatch_weight = None

        return step

    def wrap_shape_trial(original: AnyFunction) -> AnyFunction:
        def find_shapes(*arguments: Any, **options: Any) -> Any:
            losses.is_finding_shapes = True
            try:
                return original(*arguments, **options)
            finally:
                losses.is_finding_shapes = False

        return find_shapes

    for schedule in (module.PipelineScheduleSingle, module.PipelineScheduleMulti):
        probe.patches.wrap(schedule, "step", wrap_step)
        for name in private.PIPELINE_SHAPE_TRIALS & set(vars(schedule)):
            probe.patches.wrap(schedule, name, wrap_shape_trial)


def _pipeline_step_starts(probe: Probe, schedule: object) -> None:
    probe.loop.leave_fast_path()
    # With `scale_grads` the schedule divides the gradients by the number of microbatches.
    averages = getattr(schedule, "scale_grads", False)
    probe.loop.losses.microbatch_weight = 1 / private.microbatches_of(schedule) if averages else 1.0
    probe.layout.stages = private.first_stage_of(schedule).group_size
    if probe.layout.stages > 1:
        probe.layout.holds_all_weights = False
