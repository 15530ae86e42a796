"""Every metric, declared once: its key, label and unit, how it is computed, and whether it is compared.

The verdict's JSON and figures, the columns of a comparison and the exports to trackers all come from here.
The keys are a contract: add to them, and rename nothing. The figures are shown in this order.
"""

import math
from dataclasses import dataclass, fields

from gputui.analysis.metrics.declaration import Column, Metric, metric
from gputui.analysis.metrics.summaries import VAL_LOSS, CardFigures, Summary, leading
from gputui.config.kinds import Kind
from gputui.protocol.series import GpuSeries, HostSeries, StepSeries
from gputui.units import UNKNOWN, clock, count, milliseconds, number, percent, quantity

_MAX_OWN_FIGURES = 3


def throughput_text(metrics: "Metrics") -> str:
    return UNKNOWN if metrics.throughput is None else f"{count(metrics.throughput)} {metrics.throughput_unit}"


def _tokens_text(metrics: "Metrics") -> str | None:
    return None if metrics.throughput_unit == "tokens/s" else f"{count(metrics.tokens_per_s)} tokens/s"


def _flops_text(metrics: "Metrics") -> str:
    flops = metrics.flops_per_step or 0
    prefixes = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
    size, prefix = next((entry for entry in prefixes if flops >= entry[0] * 0.9995), (1, ""))
    return f"{number(flops / size)} {prefix}FLOPs a step"


def _parameters_text(metrics: "Metrics") -> str:
    trained, total = metrics.parameters, metrics.total_parameters
    if total is None:
        return f"{count(trained)} trainable"
    return (
        f"{count(total)}, all trainable"
        if total == trained
        else f"{count(trained)} trainable of {count(total)}"
    )


def _own_figures(logged: dict[str, Summary]) -> list[tuple[str, str]]:
    """The few of a job's own metrics that say most about its result."""
    figures = []
    for name in leading(logged)[:_MAX_OWN_FIGURES]:
        summary, figure = logged[name], number(logged[name].last)
        if name == VAL_LOSS and summary.min is not None and summary.min != summary.last:
            figure += f", best {number(summary.min)} at step {summary.min_step:,}"
        figures.append((name, figure))
    return figures


def _reference_text(metrics: "Metrics") -> str:
    tflops, version = metrics.reference_tflops, (metrics.reference_torch or "").partition("+")[0]
    figure = quantity(tflops, "TFLOP/s") if tflops else milliseconds(metrics.reference_step_ms)
    return f"{figure}, with torch {version}"


def _activity_text(metrics: "Metrics") -> str:
    activity = {"busy": metrics.gpu_busy_pct, "SM": metrics.gpu_sm_pct, "tensor": metrics.gpu_tensor_pct}
    return ", ".join(f"{name} {pct:.0f}%" for name, pct in activity.items() if pct is not None)


def _energy_text(metrics: "Metrics") -> str:
    figure = quantity((metrics.energy_j or 0) / 3600, "Wh")
    if metrics.energy_per_step_j:
        figure += ", " + quantity(metrics.energy_per_step_j, "J a step")
    return f"about {figure}" if metrics.energy_estimated else figure


@dataclass(frozen=True, kw_only=True)
class Metrics:
    steps: int = metric("", "", lambda run: run.lead.steps, default=int)
    total_steps: int | None = metric("", "", lambda run: run.total.steps if run.total else None)
    total_steps_estimated: bool | None = metric(
        "", "", lambda run: run.total.is_estimate if run.total else None
    )
    steps_before: int = metric("", "", lambda run: run.steps_before(), default=int)
    epoch: int | None = metric("", "", lambda run: run.epoch.number if run.epoch else None)
    total_epochs: int | None = metric("", "", lambda run: run.epoch.total if run.epoch else None)
    timed_steps: int = metric("", "", lambda run: len(run.lead.timed_ms), default=int)

    # Speed. A step of the card check lasts a set time, so its length says nothing.
    median_step_ms: float | None = metric(
        "step",
        "ms",
        lambda run: run.step_percentile(50),
        labels_by_kind={"inference": "latency", "card": ""},
        column=Column("step", place=20),
    )
    mean_step_ms: float | None = metric("", "ms", lambda run: run.mean_step_ms)
    p95_step_ms: float | None = metric(
        "p95", "ms", lambda run: run.step_percentile(95), labels_by_kind={"card": ""}
    )
    phase_ms: dict[str, float] = metric("", "ms", lambda run: run.phase_ms(), default=dict)
    time_pct: dict[str, float] | None = metric("", "%", lambda run: run.time_pct())
    throughput: float | None = metric(
        "throughput",
        "items/s",
        lambda run: run.work.throughput,
        text=throughput_text,
        column=Column("{throughput_unit}", place=10, format_value=count),
    )
    throughput_from_inputs: bool | None = metric("", "", lambda run: run.facts.samples_from_inputs)
    throughput_unit: str | None = metric("", "", lambda run: run.work.throughput_unit())
    tokens_per_s: float | None = metric(
        "tokens", "tokens/s", lambda run: run.work.tokens_per_s, text=_tokens_text
    )
    flops_per_step: float | None = metric(
        "work", "FLOPs", lambda run: run.work.flops_per_step, text=_flops_text
    )
    mfu_pct: float | None = metric("MFU", "%", lambda run: run.work.mfu_pct())
    reference_pct: float | None = metric("", "%", lambda run: run.against.speed_pct if run.against else None)
    reference_step_ms: float | None = metric(
        "", "ms", lambda run: run.against.reference.step_ms if run.against else None
    )
    reference_tflops: float | None = metric(
        "", "TFLOP/s", lambda run: run.against.reference.tflops if run.against else None
    )
    reference_torch: str | None = metric(
        "reference",
        "",
        lambda run: run.against.reference.torch if run.against else None,
        text=_reference_text,
    )
    computation_pct: float | None = metric(
        "computing",
        "%",
        lambda run: run.profile.share_pct("computation") if run.profile else None,
        text=lambda metrics: f"{number(metrics.computation_pct, 2)}% of a profiled step",
        column=Column("computing", place=50, format_value=percent),
    )
    profile_ms: dict[str, float] = metric(
        "", "ms", lambda run: run.profile.split_ms if run.profile else {}, default=dict
    )

    # Inference
    inferences_per_s: float | None = metric(
        "inferences",
        "/s",
        lambda run: run.work.inferences_per_s(),
        text=lambda metrics: f"{number(metrics.inferences_per_s)}/s",
    )
    ttft_ms: float | None = metric("first token", "ms", lambda run: run.timed_median(StepSeries.TTFT_MS))
    decode_tokens_per_s: float | None = metric(
        "decode", "tokens/s", lambda run: run.timed_median(StepSeries.DECODE_TOKENS_PER_S)
    )

    # The card check. Of several cards, each figure is the lowest.
    burst_tflops: float | None = metric(
        "burst", "TFLOP/s", lambda run: run.lowest(lambda card: card.burst_tflops)
    )
    sustained_tflops: float | None = metric(
        "sustained", "TFLOP/s", lambda run: run.lowest(lambda card: card.sustained_tflops)
    )
    memory_gb_per_s: float | None = metric(
        "memory", "GB/s", lambda run: run.lowest(lambda card: card.memory_gb_per_s)
    )
    to_device_gb_per_s: float | None = metric(
        "to device", "GB/s", lambda run: run.lowest(lambda card: card.to_device_gb_per_s)
    )
    to_host_gb_per_s: float | None = metric(
        "to host", "GB/s", lambda run: run.lowest(lambda card: card.to_host_gb_per_s)
    )
    all_reduce_gb_per_s: float | None = metric("all-reduce", "GB/s", lambda run: run.all_reduce_gb_per_s())
    cards: list[CardFigures] | None = metric("", "", lambda run: run.cards)

    # Tiering and ranks
    device_tier_gb: float | None = metric(
        "device tier", "GB", lambda run: run.last(StepSeries.DEVICE_TIER_GB)
    )
    host_tier_gb: float | None = metric("host tier", "GB", lambda run: run.last(StepSeries.HOST_TIER_GB))
    moved_gb: float | None = metric("moved", "GB a step", lambda run: run.last(StepSeries.MOVED_GB))
    slowest_rank: int | None = metric(
        "slowest rank", "", lambda run: run.slowest_rank(), text=lambda metrics: str(metrics.slowest_rank)
    )

    # Learning
    initial_loss: float | None = metric("", "", lambda run: run.losses.first)
    final_loss: float | None = metric(
        "loss",
        "",
        lambda run: run.losses.last,
        text=lambda metrics: " to ".join(map(number, metrics.loss_ends)),
        column=Column(""),
    )
    early_loss: float | None = metric("", "", lambda run: run.early_loss())
    late_loss: float | None = metric("", "", lambda run: run.late_loss(), column=Column("loss", place=60))
    loss_decrease_pct: float | None = metric("", "%", lambda run: run.loss_decrease_pct())
    logged: dict[str, Summary] = metric("", "", lambda run: run.logged, default=dict)
    all_grads_finite: bool | None = metric("", "", lambda run: run.always_true(StepSeries.FINITE_GRADS))
    weights_changed_pct: float | None = metric("", "%", lambda run: run.facts.weights_changed_pct)

    # The machine
    peak_mem_gb: float | None = metric(
        "peak VRAM",
        "GB",
        lambda run: run.peak_mem_gb(),
        column=Column("VRAM", place=30, shows_change=True),
    )
    memory_gb: dict[str, float] | None = metric("", "GB", lambda run: run.memory_split_gb())
    memory_by_module_gb: dict[str, float] | None = metric(
        "", "GB", lambda run: run.memory_profile.modules_gb if run.memory_profile else None
    )
    memory_by_line_gb: dict[str, float] | None = metric(
        "", "GB", lambda run: run.memory_profile.lines_gb if run.memory_profile else None
    )
    process_vram_gb: float | None = metric("its VRAM", "GB", lambda run: run.process_vram_gb())
    peak_ram_gb: float | None = metric(
        "peak RAM",
        "GB",
        lambda run: run.host_peak_gb(HostSeries.RAM_BYTES),
        text=lambda metrics: None if metrics.peak_mem_gb else quantity(metrics.peak_ram_gb, "GB"),
    )
    gpu_busy_pct: float | None = metric(
        "GPU", "%", lambda run: run.gpu_median(GpuSeries.BUSY_PCT), text=_activity_text
    )
    gpu_sm_pct: float | None = metric("", "%", lambda run: run.gpu_median(GpuSeries.SM_PCT))
    gpu_tensor_pct: float | None = metric("", "%", lambda run: run.gpu_median(GpuSeries.TENSOR_PCT))
    gpu_power_w: float | None = metric("power", "W", lambda run: run.gpu_median(GpuSeries.POWER_W))
    energy_j: float | None = metric(
        "energy", "J", lambda run: run.energy.joules if run.energy else None, text=_energy_text
    )
    energy_per_step_j: float | None = metric(
        "",
        "J",
        lambda run: run.energy_per_step_j(),
        column=Column("J/step", place=70, format_value=number, shows_change=True),
    )
    energy_estimated: bool | None = metric("", "", lambda run: run.energy.estimated if run.energy else None)

    # The run as a whole
    parameters: int | None = metric("parameters", "", lambda run: run.facts.parameters, text=_parameters_text)
    total_parameters: int | None = metric("", "", lambda run: run.facts.total_parameters)
    model_load_s: float | None = metric("model load", "s", lambda run: run.facts.model_load_s)
    warm_start: bool | None = metric("", "", lambda run: run.facts.warm_start)
    duration_s: float | None = metric(
        "whole run", "s", lambda run: run.duration_s(), text=lambda metrics: clock(metrics.duration_s or 0)
    )

    def __post_init__(self) -> None:
        if self.early_loss is None:  # An older verdict has only the losses of single batches.
            object.__setattr__(self, "early_loss", self.initial_loss)
            object.__setattr__(self, "late_loss", self.final_loss)

    @property
    def loss_ends(self) -> tuple[float | None, float | None]:
        """The first and the last loss as a person reads them."""
        return self.early_loss, self.late_loss

    def figures(self, kind: Kind) -> list[tuple[str, str]]:
        """The label and the text of each figure that a verdict shows."""
        shown = []
        for key, declared in METRICS.items():
            label, value = declared.labels_by_kind.get(kind, declared.label), getattr(self, key)
            if label and value is not None:
                shown.append((label, declared.text(self) if declared.text else declared.format_value(value)))
            if key == "logged":
                shown += _own_figures(self.logged)
        return [(label, text) for label, text in shown if text]

    def numbers(self) -> dict[str, float]:
        """The metrics that are one finite number, by key."""
        values = {key: getattr(self, key) for key in METRICS}
        return {
            key: float(value)
            for key, value in values.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }


METRICS: dict[str, Metric] = {field.name: field.metadata[Metric] for field in fields(Metrics)}
COMPARED: dict[str, Column] = {key: declared.column for key, declared in METRICS.items() if declared.column}
