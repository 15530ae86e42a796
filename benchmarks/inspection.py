"""What it costs to look into a job: the first steps' inspection, and the profiles that wait for a fault.

python benchmarks/inspection.py [--device cuda]

It trains BERT-base (two layers of it on a CPU) bare, watched, and under each profile, and times itself.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

from common import GPUTUI, scratch_home

FIRST_STEPS, LATER_STEPS = 10, 30
WAYS = {
    "bare": [],
    "watched": [*GPUTUI, "run", "--headless", "--"],
    "--profile memory": [*GPUTUI, "run", "--headless", "--profile", "memory", "--"],
    "--profile nan": [*GPUTUI, "run", "--headless", "--profile", "nan", "--"],
}


def train(device: str) -> None:
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    layers, rows = (2, 2) if device == "cpu" else (12, 32)
    model = BertForSequenceClassification(BertConfig(num_hidden_layers=layers)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    tokens, times_s = torch.randint(1000, (rows, 128), device=device), []
    for _ in range(FIRST_STEPS + LATER_STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens[:, 0] % 2).loss
        loss.backward()
        optimizer.step()
        loss.item()
        times_s.append(time.perf_counter() - start)
    print("times", json.dumps([sum(times_s[:FIRST_STEPS]), statistics.median(times_s[FIRST_STEPS:])]))


def measure(way: list[str], device: str) -> list[float]:
    command = [*way, sys.executable, __file__, "--train", "--device", device]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(next(line for line in output.splitlines() if line.startswith("times "))[6:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.device)
        return
    with scratch_home():
        times = {name: measure(way, options.device) for name, way in WAYS.items()}
    for name, (first_s, step_s) in times.items():
        later = f"a later step {1000 * step_s:.1f} ms, {step_s / times['bare'][1]:.2f} times bare"
        print(f"{name}: the first {FIRST_STEPS} steps {first_s:.2f} s; {later}")


if __name__ == "__main__":
    main()
