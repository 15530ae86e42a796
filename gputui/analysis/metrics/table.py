"""Every metric's key, unit and label, and whether it is compared. measure.py computes them.

The verdict's JSON and figures, the columns of a comparison and the exports to trackers all come from here.
The keys are a contract: add to them, and rename nothing. The figures are shown in this order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from gputui.analysis.metrics.summaries import VAL_LOSS, CardFigures, Summary, leading
from gputui.config.kinds import Kind
from gputui.units import UNKNOWN, clock, count, milliseconds, number, percent, quantity

_MAX_OWN_FIGURES = 3
_LABELS_BY_KIND: dict[Kind, dict[str, str]] = {
    "inference": {"median_step_ms": "latency"},
    # A step of the card check lasts a set time, so its length says nothing.
    "card": {"median_step_ms": "", "p95_step_ms": ""},
}


class Column(NamedTuple):
    """How a metric appears where runs are compared. A group of repeats shows the median of its runs."""

    heading: str
    """It may hold {throughput_unit}. With none, the metric is only in the JSON."""
    place: int = 100
    """Lower numbers come first, and are the last to move to a second table on a narrow screen."""
    format_value: Callable[[float], str] | None = None
    """Writes a value, where the metric's own unit is not wanted."""
    shows_change: bool = False
    """Whether a value comes with its change from the baseline, in percent."""


class Metric(NamedTuple):
    unit: str = ""
    label: str = ""
    """Its name among the verdict's figures. With none it is only in the JSON and the exports."""
    text: "Callable[[Metrics], str | None] | None" = None
    """Writes the figure, where that takes more than the value and the unit. None from it hides the figure."""
    column: Column | None = None

    def format_value(self, value: float) -> str:
        return milliseconds(value) if self.unit == "ms" else quantity(value, self.unit)


def metric(
    unit: str,
    label: str = "",
    text: "Callable[[Metrics], str | None] | None" = None,
    column: Column | None = None,
) -> Any:
    """A field of Metrics that has a unit, a label or a column. It is None where it is not known."""
    return field(default=None, metadata={Metric: Metric(unit, label, text, column)})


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


# With slots, as msgspec would else leave the keys that an older verdict lacks out of its JSON.
@dataclass(frozen=True, kw_only=True, slots=True)
class Metrics:
    steps: int = 0
    total_steps: int | None = None
    total_steps_estimated: bool | None = None
    steps_before: int = 0
    epoch: int | None = None
    total_epochs: int | None = None
    timed_steps: int = 0

    # Speed
    median_step_ms: float | None = metric("ms", "step", column=Column("step", place=20))
    mean_step_ms: float | None = metric("ms")
    p95_step_ms: float | None = metric("ms", "p95")
    speedup: float | None = metric("×")
    plain_step_ms: float | None = metric("ms")
    sped_up_step_ms: float | None = metric("ms")
    speedup_checks: int | None = None
    phase_ms: dict[str, float] = field(default_factory=dict)
    time_pct: dict[str, float] | None = None
    throughput: float | None = metric(
        "items/s", "throughput", throughput_text, Column("{throughput_unit}", place=10, format_value=count)
    )
    throughput_from_inputs: bool | None = None
    throughput_unit: str | None = None
    tokens_per_s: float | None = metric("tokens/s", "tokens", _tokens_text)
    flops_per_step: float | None = metric("FLOPs", "work", _flops_text)
    mfu_pct: float | None = metric("%", "MFU")
    reference_pct: float | None = metric("%")
    reference_step_ms: float | None = metric("ms")
    reference_tflops: float | None = metric("TFLOP/s")
    reference_torch: str | None = metric("", "reference", _reference_text)
    computation_pct: float | None = metric(
        "%",
        "computing",
        lambda metrics: f"{number(metrics.computation_pct, 2)}% of a profiled step",
        Column("computing", place=50, format_value=percent),
    )
    profile_ms: dict[str, float] = field(default_factory=dict)

    # Inference
    inferences_per_s: float | None = metric(
        "/s", "inferences", lambda metrics: f"{number(metrics.inferences_per_s)}/s"
    )
    ttft_ms: float | None = metric("ms", "first token")
    decode_tokens_per_s: float | None = metric("tokens/s", "decode")
    decode_bandwidth_pct: float | None = metric(
        "%", "decode reads", lambda metrics: f"{percent(metrics.decode_bandwidth_pct or 0)} of the bandwidth"
    )

    # The card check. Of several cards, each figure is the lowest.
    burst_tflops: float | None = metric("TFLOP/s", "burst")
    sustained_tflops: float | None = metric("TFLOP/s", "sustained")
    memory_gb_per_s: float | None = metric("GB/s", "memory")
    to_device_gb_per_s: float | None = metric("GB/s", "to device")
    to_host_gb_per_s: float | None = metric("GB/s", "to host")
    all_reduce_gb_per_s: float | None = metric("GB/s", "all-reduce")
    cards: list[CardFigures] | None = None

    # Tiering and ranks
    device_tier_gb: float | None = metric("GB", "device tier")
    host_tier_gb: float | None = metric("GB", "host tier")
    moved_gb: float | None = metric("GB a step", "moved")
    slowest_rank: int | None = metric("", "slowest rank", lambda metrics: str(metrics.slowest_rank))

    # Learning
    initial_loss: float | None = None
    final_loss: float | None = metric(
        "", "loss", lambda metrics: " to ".join(map(number, metrics.loss_ends)), Column("")
    )
    early_loss: float | None = None
    late_loss: float | None = metric("", column=Column("loss", place=60))
    loss_decrease_pct: float | None = metric("%")
    logged: dict[str, Summary] = field(default_factory=dict)
    all_grads_finite: bool | None = None
    weights_changed_pct: float | None = metric("%")

    # The machine
    peak_mem_gb: float | None = metric("GB", "peak VRAM", column=Column("VRAM", place=30, shows_change=True))
    memory_gb: dict[str, float] | None = None
    memory_by_module_gb: dict[str, float] | None = None
    memory_by_line_gb: dict[str, float] | None = None
    process_vram_gb: float | None = metric("GB", "its VRAM")
    peak_ram_gb: float | None = metric(
        "GB", "peak RAM", lambda metrics: None if metrics.peak_mem_gb else quantity(metrics.peak_ram_gb, "GB")
    )
    gpu_busy_pct: float | None = metric("%", "GPU", _activity_text)
    gpu_sm_pct: float | None = metric("%")
    gpu_tensor_pct: float | None = metric("%")
    gpu_power_w: float | None = metric("W", "power")
    energy_j: float | None = metric("J", "energy", _energy_text)
    energy_per_step_j: float | None = metric(
        "J", column=Column("J/step", place=70, format_value=number, shows_change=True)
    )
    energy_estimated: bool | None = None

    # The run as a whole
    parameters: int | None = metric("", "parameters", _parameters_text)
    total_parameters: int | None = None
    model_load_s: float | None = metric("s", "model load")
    warm_start: bool | None = None
    duration_s: float | None = metric("s", "whole run", lambda metrics: clock(metrics.duration_s or 0))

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
            label, value = _LABELS_BY_KIND.get(kind, {}).get(key, declared.label), getattr(self, key)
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


METRICS: dict[str, Metric] = {row.name: row.metadata.get(Metric, Metric()) for row in fields(Metrics)}
COMPARED: dict[str, Column] = {key: declared.column for key, declared in METRICS.items() if declared.column}
