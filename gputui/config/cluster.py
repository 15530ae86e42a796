"""The options that spread one run over several nodes."""

import re
from collections.abc import Mapping

import msgspec

from gputui.config.run_config import Config
from gputui.errors import UsageError


def on_nodes(
    config: Config, nnodes: int, node: int, run_id: str | None, options: Mapping[str, str]
) -> Config:
    if run_id is not None and (not re.fullmatch(r"\w[\w.-]{0,63}", run_id, re.ASCII) or run_id == "last"):
        raise UsageError(f"--run-id takes up to 64 letters, digits, '.', '_' and '-', not '{run_id}'.")
    if node >= nnodes:
        raise UsageError(f"--node-rank counts from 0, so it must be below --nnodes ({nnodes}).")
    if nnodes == 1 and not options:
        return config
    starts_its_own_ranks = config.command is not None and not options
    if config.traits.takes_ranks and not config.traits.has_engines and nnodes > 1:
        raise UsageError(f"{config.preset} tests one machine. Run it on each node by itself.")
    if not (config.traits.takes_ranks or starts_its_own_ranks):
        raise UsageError(
            f"Only training and the card check run under torchrun, and {config.preset} is neither."
        )
    if nnodes > 1 and run_id is None:
        raise UsageError("Several nodes need the same --run-id, and GPUTUI_HOME in a folder that they share.")
    if starts_its_own_ranks:
        return msgspec.structs.replace(config, nnodes=nnodes)
    if nnodes > 1 and not {"rdzv-endpoint", "master-addr"} & set(options):
        raise UsageError("Several nodes need --rdzv-endpoint HOST:PORT or --master-addr, to find each other.")
    return msgspec.structs.replace(config, nproc=config.nproc or 1, nnodes=nnodes, rendezvous=dict(options))
