"""Starting ranks under torchrun, and learning from its summary which of them a signal killed."""

import re
import signal
import time
from collections.abc import Iterator

from gputui import events
from gputui.config.run_config import Config
from gputui.interpreter import python_module
from gputui.units import signal_name

_KILLED = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+)")


def command(config: Config, node: int, run_id: str, worker: list[str]) -> list[str]:
    # With no options, a free port on loopback, so that several runs can share a machine.
    alone = {"rdzv-backend": "c10d", "rdzv-endpoint": "127.0.0.1:0", "local-addr": "127.0.0.1"}
    options = {"nproc-per-node": config.nproc, "nnodes": config.nnodes, "node-rank": node, "rdzv-id": run_id}
    options |= config.rendezvous or alone
    flags = [f"--{name}={value}" for name, value in options.items()]
    return [*python_module("torch.distributed.run"), *flags, "--max-restarts=0", "--no-python", *worker]


def silent_deaths(text: str) -> Iterator[events.Failure]:
    """The ranks that torchrun's summary says a signal killed.

    torchrun exits with 1 whatever happened, and such a rank cannot report its own death.
    """
    others, _, root = text.rpartition("Root Cause (first observed failure)")
    for part in (root, others) if others else ():
        for rank, code in _KILLED.findall(part):
            # torchrun itself sends SIGTERM to the ranks that are left.
            if int(code) < 0 and (part is root or -int(code) != signal.SIGTERM):
                yield events.Failure(
                    t=time.time(), rank=int(rank), kind="signal", message=signal_name(-int(code))
                )
