"""The panels that only one kind of workload has."""

from dataclasses import replace

import numpy as np

from gputui.analysis.metrics.table import Metrics
from gputui.data.run import RunData
from gputui.hardware import specs
from gputui.protocol.series import StepSeries
from gputui.report.panels.panel import Panel, View
from gputui.report.panels.steps import step_chart
from gputui.report.text.lines import Line, muted, strong, text
from gputui.report.views import status
from gputui.units import count, milliseconds, number, percent, quantity


def throughput(run: RunData, metrics: Metrics, view: View) -> Panel:
    timed, items = run.lead.timed_ms, run.lead.facts.items_per_step
    if not (len(timed) and items):
        return Panel(name="Throughput", why_empty=status.waiting_for(run, "throughput", with_stage=True))
    curve, step_ms = view.curve(timed, 0, "s1"), timed.at(view.cursor)
    rate = replace(curve, y=items * 1000 / np.maximum(curve.y, 1e-9))
    return Panel(
        name="Throughput",
        readings=[
            strong(count(items * 1000 / step_ms if step_ms else None)) + muted(" tokens/s"),
            text(number(metrics.inferences_per_s)) + muted(" inferences/s"),
        ],
        chart=step_chart(run, view, [rate], include=(0,)),
        caption=[
            _figure("first token", metrics.ttft_ms, milliseconds(metrics.ttft_ms)),
            _figure("decode", metrics.decode_tokens_per_s, f"{count(metrics.decode_tokens_per_s)}/s"),
            _figure("bandwidth", metrics.decode_bandwidth_pct, percent(metrics.decode_bandwidth_pct or 0)),
        ],
    )


def products(run: RunData, metrics: Metrics, view: View) -> Panel:
    series, device = run.lead.series, run.lead.device
    if not len(series[StepSeries.TFLOPS]):
        return Panel(name="Matmul", why_empty=status.waiting_for(run, "product", with_stage=True))
    rating, limit_pct = specs.rating(device.name) if device else None, run.config.checks.min_sustained_pct
    value, wrong = series[StepSeries.TFLOPS].at(view.cursor), series[StepSeries.WRONG_PRODUCTS].y.sum()
    limit = rating.tflops * limit_pct / 100 if rating and limit_pct else None
    curve = view.curve(series[StepSeries.TFLOPS], 0, "s1")
    chart = step_chart(run, view, [curve], include=(0, rating.tflops if rating else 0))
    return Panel(
        name="Matmul",
        readings=[
            strong(number(value)) + muted(" TFLOP/s"),
            muted(f"{percent(100 * value / rating.tflops)} of rated") if rating and value else [],
        ],
        chart=replace(chart, log=False, limit=(limit, f"pass above {number(limit)}") if limit else None),
        caption=[
            _figure("burst", metrics.burst_tflops, number(metrics.burst_tflops)),
            text(f"{series[StepSeries.PRODUCTS].y.sum():,.0f}") + muted(" products"),
            strong(f"{wrong:,.0f} wrong", "bad") if wrong else text("0 wrong", "good"),
        ],
    )


def bandwidth(run: RunData, metrics: Metrics, view: View) -> Panel:
    device = run.lead.device
    rating = specs.rating(device.name) if device else None
    memory_gb_per_s, bus = metrics.memory_gb_per_s, (metrics.to_device_gb_per_s, metrics.to_host_gb_per_s)
    if memory_gb_per_s is None:
        return Panel(name="Bandwidth", why_empty=status.waiting_for(run, "bandwidth"))
    bars = [("memory", memory_gb_per_s, "s4"), ("rated", rating.gb_per_s if rating else None, "muted")]
    bars += [("to device", bus[0], "s5"), ("to host", bus[1], "s2")]
    return Panel(
        name="Bandwidth",
        readings=[strong(number(memory_gb_per_s)) + muted(" GB/s")],
        bars=[(label, value, style) for label, value, style in bars if value is not None],
    )


def tiers(run: RunData, metrics: Metrics, view: View) -> Panel:
    series = run.lead.series
    kinds = ((StepSeries.HOST_TIER_GB, "host", "s2"), (StepSeries.DEVICE_TIER_GB, "device", "s4"))
    moved_gb = series[StepSeries.MOVED_GB].at(view.cursor)
    curves = [view.curve(series[name], index, style) for index, (name, _, style) in enumerate(kinds)]
    return Panel(
        name="Tiers",
        readings=[
            text(f"{label} ", style) + strong(number(series[name].at(view.cursor)))
            for name, label, style in kinds
        ],
        chart=replace(step_chart(run, view, curves, include=(0,)), log=False),
        caption=[muted("GB of activations"), _figure("moved", moved_gb, quantity(moved_gb, "GB"))],
    )


def _figure(label: str, known: float | None, value: str) -> Line:
    return [] if known is None else muted(f"{label} ") + text(value)
