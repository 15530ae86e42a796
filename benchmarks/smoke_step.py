"""Times qwen-smoke's step on each engine, beside the loop that one would write first.

python benchmarks/smoke_step.py [--engines eager,graph,compile]
"""

import argparse
import math
import statistics
import time

import torch
import torch.nn.functional as F
from common import run_preset, scratch_home
from transformers import AutoConfig, AutoModelForCausalLM

from gputui.workloads.architectures import ARCHITECTURES
from gputui.workloads.composed_loss import encode_example

MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
STEPS = 50
WARMUP = 5
TARGET_SPEEDUP = 10


def plain_loop() -> tuple[float, float, list[float]]:
    """Four forward passes, full logits, two host syncs for each parameter, and the default AdamW."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = AutoConfig.for_model(**ARCHITECTURES[MODEL])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    example = encode_example(None, torch.device("cuda"))
    chosen, rejected, length = example.pair[:1], example.pair[1:], example.response_length

    def log_probs(ids: torch.Tensor) -> torch.Tensor:
        return model(ids).logits[0, -length - 1 : -1].float().log_softmax(-1)

    def score(ids: torch.Tensor) -> torch.Tensor:
        return -F.nll_loss(log_probs(ids), ids[0, -length:], reduction="sum")

    with torch.no_grad():
        initial_margin = score(chosen) - score(rejected)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    times_ms, losses = [], []
    for _ in range(STEPS):
        started = time.perf_counter()
        student = log_probs(chosen)
        with torch.no_grad():
            teacher = log_probs(example.hinted)
        mean = torch.logaddexp(student, teacher) - math.log(2)
        jsd = sum(F.kl_div(mean, side, log_target=True, reduction="batchmean") for side in (student, teacher))
        dpo = -F.logsigmoid(0.1 * (score(chosen) - score(rejected) - initial_margin))
        loss = F.nll_loss(student, chosen[0, -length:]) + 0.1 * jsd / 2 + 0.05 * dpo
        optimizer.zero_grad()
        loss.backward()
        for weight in model.parameters():
            if not (weight.grad.isfinite().all() and math.isfinite(weight.grad.norm().item())):
                raise SystemExit("The plain loop's gradients are not finite.")
        optimizer.step()
        losses.append(loss.item())
        torch.cuda.synchronize()
        times_ms.append(1000 * (time.perf_counter() - started))
    return statistics.median(times_ms[WARMUP:]), torch.cuda.max_memory_allocated() / 1e9, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", default="eager,graph")
    engines = parser.parse_args().engines.split(",")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    rows = {}
    with scratch_home():
        for engine in engines:
            verdict, series = run_preset("qwen-smoke", engine=engine, weights="random")
            rows[engine] = (
                verdict["metrics"]["median_step_ms"],
                verdict["metrics"]["peak_mem_gb"],
                series["loss"],
            )
    rows = {"plain loop": plain_loop(), **rows}

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, random weights, {STEPS} steps")
    print(f"{'':12}{'ms a step':>10}{'speedup':>9}{'peak GB':>9}  {'loss':18}largest gap to {engines[0]}")
    for name, (step_ms, peak_gb, losses) in rows.items():
        gap = max(abs(a - b) for a, b in zip(losses, rows[engines[0]][2], strict=True))
        speedup = rows["plain loop"][0] / step_ms
        ends = f"{losses[0]:.3f} to {losses[-1]:.3f}"
        print(f"{name:12}{step_ms:10.2f}{speedup:9.1f}{peak_gb:9.2f}  {ends:18}{gap:.2g}")
    if "graph" in rows and rows["plain loop"][0] / rows["graph"][0] < TARGET_SPEEDUP:
        raise SystemExit(f"The graph engine is less than {TARGET_SPEEDUP} times as fast as the plain loop.")


if __name__ == "__main__":
    main()
