"""What the probe adds to a step of about 1 ms, in fresh processes that alternate with the bare loop.

python benchmarks/probe_overhead.py [--device cuda] [--loops plain,amp,compiled,graph,loader] [--pairs 5]

A launch-bound step differs by 15% between identical processes, which would drown the probe. So each watched
process also alternates blocks of steps with the probe's hooks on and taken off.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

from common import GPUTUI, scratch_home

BLOCKS = 100
BLOCK_S = 0.08


def make_step(loop: str, device: str):
    import torch

    depth, width, rows = (
        (5, 128, 48) if device == "cpu" else (7, 1024, 1024) if loop == "graph" else (10, 256, 64)
    )
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=loop == "graph")
    scaler, x = torch.amp.GradScaler(device, enabled=loop == "amp"), torch.randn(rows, width, device=device)
    forward = torch.compile(model) if loop == "compiled" else model

    loader = torch.utils.data.DataLoader(range(10**8), batch_size=4)
    batches = iter(loader) if loop == "loader" else None

    def step() -> None:
        if batches is not None:
            next(batches)
        optimizer.zero_grad()
        if loop == "amp":
            with torch.autocast(device):
                loss = forward(x).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            forward(x).square().mean().backward()
            optimizer.step()

    if loop != "graph":
        return step
    torch.cuda.set_stream(torch.cuda.Stream())
    for _ in range(3):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return lambda: graph.replay()


def child(loops: list[str], device: str) -> None:
    import torch

    torch.set_num_threads(1)
    hooks, synchronize = sys.modules.get("gputui.probe.hooks"), torch.get_device_module(device).synchronize

    def block_us(step, count: int) -> float:
        synchronize()
        started = time.perf_counter()
        for _ in range(count):
            step()
        synchronize()
        return (time.perf_counter() - started) / count * 1e6

    results = {}
    for loop in loops:
        step = make_step(loop, device)
        block_us(step, 30)
        count, on, off = round(BLOCK_S * 1e6 / block_us(step, 30)), [], []
        for _ in range(BLOCKS // 2):
            on.append(block_us(step, count))
            if hooks:
                hooks.detach()
                off.append(block_us(step, count))
                hooks.attach()
        added = [a - b for a, b in zip(on, off, strict=False)]
        results[loop] = statistics.median(on), statistics.median(added) if added else None
        print(loop, results[loop], file=sys.stderr)
        del step
    print("RESULT", json.dumps(results))


def measure(prefix: list[str], arguments: argparse.Namespace) -> dict:
    command = [
        *prefix,
        sys.executable,
        __file__,
        "--child",
        "--device",
        arguments.device,
        "--loops",
        arguments.loops,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode or "probe turned itself off" in done.stdout:
        raise SystemExit(done.stdout[-3000:] + done.stderr[-3000:])
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("RESULT"))[7:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--loops", default="plain")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        child(arguments.loops.split(","), arguments.device)
        return
    with scratch_home():
        pairs = [
            (measure([], arguments), measure([*GPUTUI, "run", "--"], arguments))
            for _ in range(arguments.pairs)
        ]
    print(f"{'':10}{'bare µs':>9}{'watched µs':>12}{'added µs':>10}{'share':>8}")
    for loop in pairs[0][0]:
        bare, watched = (statistics.median(pair[side][loop][0] for pair in pairs) for side in (0, 1))
        added = statistics.median(pair[1][loop][1] for pair in pairs)
        print(f"{loop:10}{bare:9.0f}{watched:12.0f}{added:10.0f}{added / (watched - added):8.1%}")


if __name__ == "__main__":
    main()
