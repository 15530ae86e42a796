"""Runs the presets one after another, and prints their figures as a Markdown table.

python benchmarks/presets.py [WORD...]     only the rows that hold one, as in hrm or baseline:compile
"""

import sys

from common import run_preset, scratch_home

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
MORE = {
    "mfu_pct": "MFU {:.1f}%",
    "ttft_ms": "first token {:.1f} ms",
    "decode_tokens_per_s": "decode {:,.0f} tokens/s",
    "host_tier_gb": "{:.2f} GB in the host tier",
    "burst_tflops": "burst {:.0f} TFLOP/s",
    "sustained_tflops": "sustained {:.0f} TFLOP/s",
    "memory_gb_per_s": "memory {:,.0f} GB/s",
    "to_device_gb_per_s": "to device {:.0f} GB/s",
    "to_host_gb_per_s": "to host {:.0f} GB/s",
}


def cell(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def main() -> None:
    print("| Preset | Engine | Status | Median step | Throughput | Peak VRAM | Also |\n" + "| --- " * 7 + "|")
    software = {}
    with scratch_home():
        for name, settings in ROWS:
            row = f"{name}:{settings.get('engine', 'auto')}"
            if sys.argv[1:] and not any(word in row for word in sys.argv[1:]):
                continue
            verdict, _ = run_preset(name, **settings)
            metrics, where = verdict["metrics"], verdict["environment"]
            software |= {
                key: where[key] for key in ("device", "driver", "torch", "transformers") if where[key]
            }
            cells = [
                f"`{name}`",
                where["engine"] or "",
                verdict["status"],
                cell(metrics["median_step_ms"], "{:.2f} ms"),
                cell(metrics["throughput"], f"{{:,.0f}} {metrics['throughput_unit']}"),
                cell(metrics["peak_mem_gb"], "{:.2f} GB"),
                ", ".join(filter(None, (cell(metrics[key], form) for key, form in MORE.items()))),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    print("\n" + ", ".join(f"{key} {value}" for key, value in software.items()))


if __name__ == "__main__":
    main()
