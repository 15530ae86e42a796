"""The parts of a verdict, for the verdict screen and for text."""

from gputui.report import marks
from gputui.report.lines import Line, flow, hanging, join, muted, strong, table, text, wrap
from gputui.runs.verdict import Check, Finding, Verdict
from gputui.units import clock, count, milliseconds, number, quantity

_STACK_LINES = 14


def value_text(check: Check) -> str:
    if check.value is None:
        return ""
    if check.unit == "steps":
        return f"{check.value:,.0f}"
    if check.unit == "%":
        return f"{check.value:.1f}%"
    return f"{number(check.value, 2)}×" if check.unit == "×" else quantity(check.value, check.unit)


def limit_text(check: Check) -> str:
    if check.limit is None:
        return ""
    return f"of {check.limit:,.0f}" if check.unit == "steps" else f"(limit {float(f'{check.limit:.3g}'):g})"


def checks(verdict: Verdict, cells: int) -> list[Line]:
    rows = []
    for check in verdict.checks:
        value = strong(value_text(check), "bad" if check.status == "fail" else "text")
        said = check.value is None or (check.unit == "steps" and check.status == "fail")
        measured = [] if said else join([value, text(limit_text(check))], 1)
        detail = text(check.detail) if check.status == "fail" else muted(_detail(check))
        plain_count = check.unit == "steps" and check.status == "pass"
        rows.append(
            [
                marks.check_mark(check),
                join([measured, muted("steps") if plain_count else detail], 2 - plain_count),
            ]
        )
    return table(rows, cells)


def figures(verdict: Verdict) -> list[tuple[str, str]]:
    """Those that are known."""
    m = verdict.metrics
    activity = (("busy", m.gpu_busy_pct), ("SM", m.gpu_sm_pct), ("tensor", m.gpu_tensor_pct))
    step = {"inference": "latency", "card": ""}.get(verdict.config.kind, "step")
    energy = [quantity(m.energy_j and m.energy_j / 3600, "Wh")]
    energy += [quantity(m.energy_per_step_j, "J a step")] * bool(m.energy_per_step_j)
    rows = (
        (step, step and m.median_step_ms, milliseconds(m.median_step_ms)),
        ("p95", step and m.p95_step_ms, milliseconds(m.p95_step_ms)),
        ("throughput", m.throughput, marks.throughput(m)),
        ("MFU", m.mfu_pct, quantity(m.mfu_pct, "%")),
        ("computing", m.computation_pct, f"{number(m.computation_pct, 2)}% of a profiled step"),
        ("inferences", m.inferences_per_s, f"{number(m.inferences_per_s)}/s"),
        ("first token", m.ttft_ms, milliseconds(m.ttft_ms)),
        ("decode", m.decode_tokens_per_s, quantity(m.decode_tokens_per_s, "tokens/s")),
        ("burst", m.burst_tflops, quantity(m.burst_tflops, "TFLOP/s")),
        ("sustained", m.sustained_tflops, quantity(m.sustained_tflops, "TFLOP/s")),
        ("memory", m.memory_gb_per_s, quantity(m.memory_gb_per_s, "GB/s")),
        ("to device", m.to_device_gb_per_s, quantity(m.to_device_gb_per_s, "GB/s")),
        ("to host", m.to_host_gb_per_s, quantity(m.to_host_gb_per_s, "GB/s")),
        ("device tier", m.device_tier_gb, quantity(m.device_tier_gb, "GB")),
        ("host tier", m.host_tier_gb, quantity(m.host_tier_gb, "GB")),
        ("moved", m.moved_gb, quantity(m.moved_gb, "GB a step")),
        ("slowest rank", m.slowest_rank, str(m.slowest_rank)),
        ("loss", m.final_loss, f"{number(m.initial_loss)} to {number(m.final_loss)}"),
        ("peak VRAM", m.peak_mem_gb, quantity(m.peak_mem_gb, "GB")),
        ("peak RAM", None if m.peak_mem_gb else m.peak_ram_gb, quantity(m.peak_ram_gb, "GB")),
        ("GPU", m.gpu_busy_pct, ", ".join(f"{name} {pct:.0f}%" for name, pct in activity if pct is not None)),
        ("power", m.gpu_power_w, quantity(m.gpu_power_w, "W")),
        ("energy", m.energy_j, "about " * bool(m.energy_estimated) + ", ".join(energy)),
        ("parameters", m.parameters, count(m.parameters)),
        ("model load", m.model_load_s, quantity(m.model_load_s, "s")),
        ("whole run", m.duration_s, clock(m.duration_s or 0)),
    )
    return [(label, value) for label, known, value in rows if known not in (None, "")]


def software(verdict: Verdict) -> list[tuple[str, str]]:
    where = verdict.environment
    names = ("device", "driver", "cuda", "torch", "transformers", "python", "backend")
    return [(name, value) for name in names if (value := getattr(where, name))]


def pairs(items: list[tuple[str, str]], cells: int) -> list[Line]:
    return flow((muted(f"{label} ") + strong(value) for label, value in items), cells, 3)


def notices(verdict: Verdict, cells: int) -> list[Line]:
    return [line for notice in verdict.notices for line in hanging(strong("! ", "warn"), text(notice), cells)]


def finding_line(finding: Finding) -> Line:
    return strong(f"▲ {finding.kind}  ", "warn") + text(finding.what)


def findings(verdict: Verdict, cells: int) -> list[Line]:
    lines: list[Line] = []
    for finding in verdict.findings:
        lines += [[]] * bool(lines)
        lines += hanging(
            strong("▲ ", "warn"), strong(f"{finding.kind}  ", "warn") + strong(finding.what), cells
        )
        lines += hanging(muted("  why   "), text(finding.why), cells)
        lines += hanging(muted("  next  "), text(finding.next), cells)
    return lines


def stack(verdict: Verdict, cells: int) -> list[Line]:
    """The end of the cause's stack, without the lines that only underline."""
    whole = verdict.cause.stack if verdict.cause else None
    rows = [row for row in (whole or "").splitlines() if row.strip(" ^~")]
    if len(rows) > _STACK_LINES:
        rows = ["… the whole stack is in the output", *rows[-_STACK_LINES:]]
    return [line for row in rows for line in wrap(muted(row[:600]), cells)]


def _detail(check: Check) -> str:
    return f"skipped: {check.detail}" if check.status == "skip" and not check.pending else check.detail
