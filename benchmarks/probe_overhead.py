"""What the probe adds to a short step.

python benchmarks/probe_overhead.py [--whole-runs] [--device cuda] [--loops
plain,amp,compiled,graph,loader,gan]

A launch-bound step differs by 15% between identical processes, and by 10% from one moment to the next, which
would drown the probe. So by default one watched process alternates short blocks of steps with the probe's
hooks on and taken off. Its background thread and the recorder run during both, so their cost does not show.

With --whole-runs it does: fresh processes, bare and under `gputui run`, take turns. Each times its loop from
the first step to the last. The processor time is that of all processes, without that of a run of one step.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

from common import GPUTUI, scratch_home

BLOCK_S = 0.025
TRIMMED = 0.05
"""The share of the differences that is left out at each end, as the machine's own hiccups."""


def make_gan_step(device: str):
    """Two optimizers and three backward passes."""
    import torch

    maker, critic = (
        torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(3))).to(device) for _ in range(2)
    )
    for_maker, for_critic = (torch.optim.Adam(one.parameters(), 1e-6) for one in (maker, critic))
    real, noise = torch.randn(2, 48, 128, device=device)

    def step() -> None:
        fake = maker(noise)
        for_critic.zero_grad()
        (critic(real) - 1).square().mean().backward()
        critic(fake.detach()).square().mean().backward()
        for_critic.step()
        for_maker.zero_grad()
        (critic(fake) - 1).square().mean().backward()
        for_maker.step()

    return step


def make_step(loop: str, device: str):
    import torch

    if loop == "gan":
        return make_gan_step(device)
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


def child(loop: str, device: str, seconds: float) -> None:
    import torch

    torch.set_num_threads(1)
    boot, synchronize = sys.modules["gputui.probe.boot"], torch.get_device_module(device).synchronize
    observers = boot.recording.loop.observers._observers.values()
    (counter,) = [observer for observer in observers if type(observer).__name__ == "FlopCounter"]

    def detach() -> None:
        boot.hooks.detach()
        # Or it would take a bare block for one large step, and then listen to the next thousand.
        counter._stop_listening()
        boot.recording.loop.script.module_calls.forget_all()

    def block_us(step, count: int, watched: bool) -> float:
        # Both sides patch torch's classes, as that makes Python forget what it has cached about them.
        detach()
        boot.hooks.attach()
        if not watched:
            detach()
        step()  # Untimed. It takes the cost of the switch, and any work that fell due with the hooks off.
        synchronize()
        started = time.perf_counter()
        for _ in range(count):
            step()
        synchronize()
        return (time.perf_counter() - started) / count * 1e6

    step = make_step(loop, device)
    block_us(step, 30, watched=True)
    count = max(round(BLOCK_S * 1e6 / block_us(step, 30, watched=True)), 1)
    pairs, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        # Each side goes first in every other pair, so that drift favours neither.
        order = (True, False) if len(pairs) % 2 else (False, True)
        times = {watched: block_us(step, count, watched) for watched in order}
        pairs.append((times[False], times[True]))
    print("RESULT", json.dumps(pairs))


def whole_run_child(loop: str, device: str, steps: int) -> None:
    import torch

    torch.set_num_threads(1)
    step, started = make_step(loop, device), time.perf_counter()
    for _ in range(steps):
        step()
    torch.get_device_module(device).synchronize()
    print("RESULT", (time.perf_counter() - started) / steps * 1e6)


def run_child(*options: str, watched: bool):
    command = [sys.executable, __file__, "--child", *options]
    with scratch_home():
        command = [*GPUTUI, "run", "--", *command] if watched else command
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode or "training went on" in done.stdout:
        raise SystemExit(done.stdout[-3000:] + done.stderr[-3000:])
    result = next(line for line in done.stdout.splitlines() if line.startswith("RESULT"))
    return json.loads(result.removeprefix("RESULT"))


def whole_runs(options: list[str], steps: int, count: int) -> tuple[list[list[float]], list[list[float]]]:
    """Pairs of a bare and a watched run: their steps' time, and their processor time for each step."""

    def measure(steps: int, watched: bool) -> tuple[float, float]:
        before = os.times()
        step_us = run_child("--whole-runs", f"--steps={steps}", *options, watched=watched)
        after = os.times()
        used_s = after.children_user + after.children_system - before.children_user - before.children_system
        return step_us, used_s * 1e6

    start_us = {
        watched: statistics.median(measure(1, watched)[1] for _ in range(3)) for watched in (False, True)
    }
    step_pairs, processor_pairs = [], []
    for pair in range(count):
        runs = {
            watched: measure(steps, watched) for watched in ((True, False) if pair % 2 else (False, True))
        }
        step_pairs.append([runs[watched][0] for watched in (False, True)])
        processor_pairs.append([(runs[watched][1] - start_us[watched]) / steps for watched in (False, True)])
    return step_pairs, processor_pairs


def row(loop: str, pairs: list[list[float]]) -> str:
    bare_us = statistics.median(bare for bare, _ in pairs)
    differences = sorted(watched - bare for bare, watched in pairs)
    cut = int(TRIMMED * len(pairs))
    kept = differences[cut : len(pairs) - cut]
    added_us = statistics.mean(kept)
    # The error of a trimmed mean comes from the values with their ends clipped, not left out.
    clipped = [min(max(difference, kept[0]), kept[-1]) for difference in differences]
    error_us = 1.96 * statistics.stdev(clipped) / (1 - 2 * TRIMMED) / len(pairs) ** 0.5
    return f"{loop:18}{bare_us:9.0f}{added_us:10.0f} ±{error_us:3.0f}{added_us / bare_us:8.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--loops", default="plain")
    parser.add_argument("--seconds", type=float, default=30, help="for each loop")
    parser.add_argument("--whole-runs", action="store_true")
    parser.add_argument("--steps", type=int, default=5000, help="of each whole run")
    parser.add_argument("--pairs", type=int, default=10, help="of whole runs")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child and arguments.whole_runs:
        whole_run_child(arguments.loops, arguments.device, arguments.steps)
        return
    if arguments.child:
        child(arguments.loops, arguments.device, arguments.seconds)
        return
    print(f"{'':18}{'bare µs':>9}{'added µs':>15}{'share':>8}")
    # Each has its own process: after a long pause, as for compiling, the probe times more steps' phases.
    for loop in arguments.loops.split(","):
        options = [f"--loops={loop}", f"--device={arguments.device}"]
        if arguments.whole_runs:
            step_pairs, processor_pairs = whole_runs(options, arguments.steps, arguments.pairs)
            print(row(loop, step_pairs), row("  processor time", processor_pairs), sep="\n")
        else:
            print(row(loop, run_child(*options, f"--seconds={arguments.seconds}", watched=True)))


if __name__ == "__main__":
    main()
