"""Starting ranks under torchrun."""

from gputui.config.run_config import Config
from gputui.interpreter import python_module


def command(config: Config, node: int, run_id: str, worker: list[str]) -> list[str]:
    # With no options, a free port on loopback, so that several runs can share a machine.
    alone = {"rdzv-backend": "c10d", "rdzv-endpoint": "127.0.0.1:0", "local-addr": "127.0.0.1"}
    options = {"nproc-per-node": config.nproc, "nnodes": config.nnodes, "node-rank": node, "rdzv-id": run_id}
    options |= config.rendezvous or alone
    flags = [f"--{name}={value}" for name, value in options.items()]
    return [*python_module("torch.distributed.run"), *flags, "--max-restarts=0", "--no-python", *worker]
