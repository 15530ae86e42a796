"""The worker as one of torchrun's ranks: joining the process group, and leaving it."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from gputui.config.run_config import Config
from gputui.probe.transport.sender import Sender
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.protocol.stages import StageName


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    local_rank: int
    local_size: int

    @classmethod
    def from_environment(cls) -> "Ranks":
        return cls(
            *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        )

    def join(self, config: Config, device: torch.device, sender: Sender) -> None:
        cards = 1 if ":" in config.device else torch.cuda.device_count()
        own_card = device.type == "cuda" and self.local_size <= cards
        backend = "nccl" if own_card and dist.is_nccl_available() else "gloo"
        if device.type == "cuda" and not own_card:
            sender.notice(
                Topic.GLOO_BACKEND, "The ranks share cards, which NCCL refuses, so they talk through gloo."
            )
        # From a warm-up on, the recorder notices a stall. The card check wants that: a bad link often hangs.
        stage = StageName.WARMING_UP if config.traits.reads_card_health else StageName.CONNECTING
        sender.stage(stage, f"{self.world_size} ranks over {backend}")
        dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
        sender.facts(Facts(backend=backend))

    def agree_on(self, value: object) -> bool:
        """Whether all ranks have the same one."""
        values: list[object] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return all(other == value for other in values)

    def leave(self) -> None:
        """Waits for all ranks. One that closed its connections early would break another's last exchange."""
        dist.barrier()
