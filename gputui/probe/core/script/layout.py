"""How a job's ranks divide the samples and the weights among them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

_DATA_PARALLEL_NAMES = ("dp", "fsdp", "data")


class Layout:
    """The integrations fill it in as the script wraps its model."""

    def __init__(self) -> None:
        self.replicas: int | None = None
        """How many groups of ranks a wrapper averages the gradients over."""
        self.stages = 1
        self.holds_all_weights = True
        """Whether this rank's optimizers show the size of the whole model."""
        self.is_sharded = False
        self.parameters: int | None = None
        self.total_parameters: int | None = None
        """The sizes of the whole model, trained and with its frozen weights, if a library knows them."""

    @property
    def keeps_gradients(self) -> bool:
        """Whether accumulated gradients are sure to be in the weights' `grad`."""
        return self.holds_all_weights and not self.is_sharded

    def splits_the_model(self, weights: Sequence[Tensor]) -> bool:
        """Whether several ranks share the work on one batch."""
        return self.stages > 1 or any(_ranks_that_split(weight) > 1 for weight in weights)

    def averages_over(self, ranks: int) -> None:
        # The experts of a mixture have a smaller group of their own.
        self.replicas = max(ranks, self.replicas or 1)

    def count_replicas(
        self, world_size: int, data_shards: int | None, weights: Sequence[Tensor]
    ) -> int | None:
        """How many groups of ranks have samples of their own, or None if nothing shows that.

        `data_shards` is into how many parts the sampler cuts the data, if it does.
        """
        replicas = data_shards or self.replicas
        ranks_in_a_replica = self.stages * max(map(_ranks_that_split, weights), default=1)
        if replicas is None and ranks_in_a_replica > 1:
            replicas = max(world_size // ranks_in_a_replica, 1)
        return replicas


def _ranks_that_split(weight: Any) -> int:
    """Among how many ranks tensor parallelism splits a weight."""
    placements = getattr(weight, "placements", None)
    if not placements:
        return 1
    mesh = weight.device_mesh
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    return math.prod(
        mesh.size(index)
        for index, (name, placement) in enumerate(zip(names, placements))
        if not (placement.is_replicate() or name.startswith(_DATA_PARALLEL_NAMES))
    )
