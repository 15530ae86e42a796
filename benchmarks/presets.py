"""Runs the presets one after another, and prints their figures as a Markdown table.

python benchmarks/presets.py [WORD...]     only the rows that hold one, as in hrm or baseline:compile
python benchmarks/presets.py --write       also make them this card's references, in references.json
"""

import argparse
import datetime
import time

import msgspec
from common import scratch_home

from gputui.analysis.metrics.reference import work_of
from gputui.config import presets
from gputui.config.resolve import resolve
from gputui.hardware import references
from gputui.protocol.notices import Topic
from gputui.runs.run import Run
from gputui.trials.lifecycle import TrialSpec
from gputui.trials.sweep import Sweep

ROWS = [
    ("tiny-gpt", {}),
    ("qwen-smoke", {}),
    ("smollm-smoke", {}),
    ("gpt2-train", {}),
    ("hrm-baseline", {}),
    ("hrm-tiered", {}),
    ("hrm-baseline", {"engine": "compile"}),
    ("phi2-inference", {}),
    ("gpt2-inference", {}),
    ("ddp-mlp", {}),
    ("gpu-check", {}),
]
VERSIONS = ("driver", "cuda", "torch", "transformers", "python", "gputui")
MORE = {
    "mfu_pct": "MFU {:.1f}%",
    "ttft_ms": "first token {:.1f} ms",
    "decode_tokens_per_s": "decode {:,.0f} tokens/s",
    "decode_bandwidth_pct": "{:.0f}% of the bandwidth",
    "host_tier_gb": "{:.2f} GB in the host tier",
    "burst_tflops": "burst {:.0f} TFLOP/s",
    "sustained_tflops": "sustained {:.0f} TFLOP/s",
    "memory_gb_per_s": "memory {:,.0f} GB/s",
    "to_device_gb_per_s": "to device {:.0f} GB/s",
    "to_host_gb_per_s": "to host {:.0f} GB/s",
}


def cell(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def measured(name: str, settings: dict[str, str]) -> Run:
    """Runs a preset as a sweep does: in a fresh fork of the warm worker."""
    sweep = Sweep([TrialSpec(name, resolve(presets.load(name), settings))], repeat=1)
    sweep.poll()
    run = Run(sweep.current.folder)
    while not sweep.done:
        time.sleep(0.2)
        sweep.poll()
    run.refresh()
    return run


def row_of(run: Run) -> str:
    verdict = run.verdict()
    metrics = verdict.metrics
    cells = [
        f"`{verdict.name}`",
        verdict.environment.engine or "",
        verdict.status,
        cell(metrics.median_step_ms, "{:.2f} ms"),
        cell(metrics.throughput, f"{{:,.0f}} {metrics.throughput_unit}"),
        cell(metrics.peak_mem_gb, "{:.2f} GB"),
        cell(metrics.reference_pct, "{:.0f}%"),
        ", ".join(filter(None, (cell(getattr(metrics, key), form) for key, form in MORE.items()))),
    ]
    return f"| {' | '.join(cells)} |"


def reference_of(run: Run) -> references.Reference | None:
    """Only a healthy run on a GPU that it had to itself can be a reference."""
    verdict = run.verdict()
    where, tflops = verdict.environment, verdict.metrics.sustained_tflops
    is_disturbed = any(finding.kind in ("throttled", "shared_gpu") for finding in verdict.findings)
    if run.on_cpu or not verdict.passed or is_disturbed or run.has_notice(Topic.ENGINE_FALLBACK):
        print(
            f"{verdict.name} gives no reference: {verdict.headline} {[one.kind for one in verdict.findings]}"
        )
        return None
    return references.Reference(
        preset=verdict.name,
        work=work_of(run),
        step_ms=None if tflops else round(verdict.metrics.median_step_ms, 3),
        tflops=tflops and round(tflops, 1),
        power_limit_w=run.used_cards[0].info.power_limit_w if run.used_cards else None,
        measured=datetime.date.today().isoformat(),
        **{key: getattr(where, key) for key in ("engine", *VERSIONS)},
    )


def write(new: list[references.Reference]) -> None:
    """Replaces the references of the same work. Those of a preset's earlier work stay, for stored runs."""
    kept = [old for old in references.all_references() if all(old.work != one.work for one in new)]
    ordered = sorted([*kept, *new], key=lambda one: (one.work.card, one.preset))
    lines = [msgspec.json.encode(one).decode() for one in ordered]
    references.FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    heads = [
        "Preset",
        "Engine",
        "Status",
        "Median step",
        "Throughput",
        "Peak VRAM",
        "Of the reference",
        "Also",
    ]
    print(f"| {' | '.join(heads)} |\n" + "| --- " * len(heads) + "|")
    software, new = {}, []
    with scratch_home():
        for name, settings in ROWS:
            row = f"{name}:{settings.get('engine', 'auto')}"
            if arguments.words and not any(word in row for word in arguments.words):
                continue
            run = measured(name, settings)
            print(row_of(run), flush=True)
            where = msgspec.structs.asdict(run.verdict().environment)
            software |= {key: where[key] for key in ("device", *VERSIONS) if where[key]}
            if arguments.write and not settings and (reference := reference_of(run)):
                new.append(reference)
                write(new)
    print("\n" + ", ".join(f"{key} {value}" for key, value in software.items()))


if __name__ == "__main__":
    main()
