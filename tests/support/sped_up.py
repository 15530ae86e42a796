"""Made-up runs on a GPU, whose speed-ups come and go."""

import json
import math

from support.recordings import recording, records_of

RECORDING = "script-slow-data"
"""It lends its machine."""
PLAIN_MS, FAST_MS, ONE_OFF_MS = 1060, 165, 4000
FLOPS, TOKENS = 8e12, 4096
BEGAN = {"no_checkpointing": 50, "replay": 60}


def sped_up_run(
    steps=100,
    *,
    began=BEGAN,
    ended=(),
    marked=(),
    asked=("auto",),
    series=lambda step: {},
    heap_gb=lambda step: 2,
    fast_busy_pct=97,
    more=(),
    has_ended=True,
):
    """Its folder. A step is fast while all are in use. `series` changes a step's values."""
    records = [record for record in records_of(RECORDING) if record["type"] in ("host", "gpu", "device")]
    now, ended, in_use = records[-1]["t"], dict(ended), []

    def add(kind, **fields):
        records.append({"type": kind, "t": now, **fields})

    add("stage", rank=0, name="training", detail="")
    add("facts", rank=0, item="samples")
    for record in more:
        add(record["type"], **record)
    for step in range(1, steps + 1):
        now += 0.001
        if step in (*began.values(), *ended.values()):
            in_use = [name for name, first in began.items() if first <= step < ended.get(name, math.inf)]
            so_far = {name: first for name, first in began.items() if first <= step}
            add("facts", rank=0, speedups=in_use, speedup_steps=so_far, speedup_checks=len(so_far))
            if len(so_far) == len(began):
                add("facts", rank=0, plain_step_ms=PLAIN_MS, sped_up_step_ms=FAST_MS if in_use else 0)
        is_fast, is_one_off = len(in_use) == len(began) > 0, step in (*began.values(), *marked)
        step_ms = ONE_OFF_MS if is_one_off else FAST_MS if is_fast else PLAIN_MS
        values = {"step_ms": step_ms, "loss": 1 + 20 / (step + 10), "samples": 8, "allocated_gb": 3}
        values |= {"data_ms": 1, "forward_ms": 0.4 * step_ms, "backward_ms": 0.5 * step_ms, "optimizer_ms": 2}
        values |= {} if "replay" in in_use else {"flops_in_step": FLOPS, "tokens_in_step": TOKENS}
        values |= {"warmup": 1} if step <= 3 else {"profiled": 1} if is_one_off else {}
        values |= series(step)
        now += values["step_ms"] / 1000
        columns = {name: [value] for name, value in (values | {"time": now}).items()}
        add("steps", rank=0, step=[step], series=columns)
        add("gpusample", index=0, busy_pct=fast_busy_pct if is_fast else 9, power_w=200)
        add("hostsample", ram_bytes=int(heap_gb(step) * 1e9), heap_bytes=int(heap_gb(step) * 1e9))
    if has_ended:
        add("exit", code=0)
    folder = recording(RECORDING, config=lambda config: config.update(speedups=list(asked)))
    folder.events_path(0).write_text("".join(json.dumps(record) + "\n" for record in records))
    if not has_ended:
        folder.claim(0)
    return folder
