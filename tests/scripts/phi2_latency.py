"""Prints the median time of Phi-2's forward pass at batch 8, in ms on a synchronized wall clock."""

import statistics
import time

import torch
import transformers

from gputui.workloads.architectures import ARCHITECTURES

with torch.device("cuda"), torch.inference_mode():
    config = transformers.AutoConfig.for_model(**ARCHITECTURES["microsoft/phi-2"])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    ids, wall_ms = torch.randint(256, (8, 2000)), []
    for _ in range(15):
        torch.cuda.synchronize()
        started = time.perf_counter()
        model(ids)
        torch.cuda.synchronize()
        wall_ms.append(1000 * (time.perf_counter() - started))
print(statistics.median(wall_ms[3:]))
