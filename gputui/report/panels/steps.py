"""The panels that run along the steps: the loss, the step time, and any other series."""

import math

from gputui.analysis.checks.training import loss_target
from gputui.analysis.metrics.loss import decrease_pct
from gputui.analysis.metrics.table import Metrics, throughput_text
from gputui.data.parts import UNTIMED
from gputui.data.run import RunData
from gputui.data.series import Series
from gputui.protocol.series import Phase, StepSeries
from gputui.report.charts.chart import Chart
from gputui.report.panels.panel import Panel, View, series_ink
from gputui.report.text.lines import Line, muted, strong, text
from gputui.report.views import status
from gputui.units import milliseconds, number, percent

_PHASE_INKS = {
    Phase.DATA: "s3",
    Phase.FORWARD: "s1",
    Phase.BACKWARD: "s2",
    Phase.OPTIMIZER: "s4",
    Phase.OTHER: "muted",
}
_SHORT_PHASES = {Phase.FORWARD: "fwd", Phase.BACKWARD: "bwd", Phase.OPTIMIZER: "opt"}


def step_range(run: RunData) -> tuple[float, float]:
    """The x axis. It runs to the planned end, unless that would leave the curve a sliver."""
    steps = run.lead.steps
    return 0, max(steps, min(run.config.steps or 0, max(4 * steps, 50)) if run.live else 0)


def loss(run: RunData, metrics: Metrics, view: View) -> Panel:
    series = run.lead.series
    if not (len(series[StepSeries.LOSS]) or len(series[StepSeries.VAL_LOSS])):
        return Panel(name="Loss", why_empty=status.waiting_for(run, "loss", with_stage=True))
    initial, value = series[StepSeries.LOSS].first, series[StepSeries.LOSS].at(view.cursor)
    readings = [_reading(value)]
    if (drop_pct := decrease_pct(initial, value)) is not None and drop_pct != 0:
        arrow, ink = ("▼", "good") if drop_pct > 0 else ("▲", "warn")
        readings.append(text(f"{arrow} {percent(abs(drop_pct))}", ink))
    curves = _loss_curves(run, view)
    labels = [label for label, _ in curves]
    legend = list(enumerate(curves)) if len(curves) > 1 else []
    limit = loss_target(run)
    return Panel(
        name="Loss",
        readings=readings + _mode(view),
        chart=Chart(
            curves=[view.curve(one, index, series_ink(index)) for index, (_, one) in enumerate(curves)],
            x_range=step_range(run),
            log=view.log,
            limit=(limit, f"pass below {number(limit)}") if limit is not None else None,
            cursor=view.cursor,
        ),
        caption=[
            view.key(i, series_ink(i), label, number(one.at(view.cursor))) for i, (label, one) in legend
        ],
        short_caption=[view.key(i, series_ink(i), _abbreviated(label, labels)) for i, (label, _) in legend],
    )


def _loss_curves(run: RunData, view: View) -> list[tuple[str, Series]]:
    """The label and the series of each curve: the loss, its channels, and the validation loss."""
    lead, channels = run.lead, run.lead.facts.channels or {}
    curves = [("total" if channels else "train", lead.series[StepSeries.LOSS])]
    if view.channels:
        curves += [(name, lead.column(name)) for name in channels]
    if len(validation := lead.series[StepSeries.VAL_LOSS]):
        curves.append((str(StepSeries.VAL_LOSS), validation))
    return curves


def step_time(run: RunData, metrics: Metrics, view: View, name: str = "Step time") -> Panel:
    lead = run.lead
    if not len(lead.series[StepSeries.STEP_MS]):
        return Panel(name=name, why_empty=status.waiting_for(run, name.lower()))
    step = view.cursor or lead.series[StepSeries.STEP_MS].span[1]
    readings = [strong(milliseconds(lead.series[StepSeries.STEP_MS].at(step)))]
    readings += [text(mark, "warn") for mark in UNTIMED if lead.series[mark].exactly_at(step)]
    if not len(lead.timed_ms):
        return Panel(name=name, readings=readings, why_empty="Warm-up steps are not charted.")
    readings += [
        muted("median ") + text(number(metrics.median_step_ms)),
        muted("p95 ") + text(number(metrics.p95_step_ms)),
        text(throughput_text(metrics)) if metrics.throughput else [],
    ]
    if metrics.median_step_ms and metrics.median_step_ms >= 999.5:
        readings[-3:-1] = [muted("median ") + text(milliseconds(metrics.median_step_ms))]
    if metrics.mfu_pct:
        readings.append(muted("MFU ") + text(percent(metrics.mfu_pct)))
    phases = {phase: metrics.phase_ms[phase] for phase in Phase if phase in metrics.phase_ms}
    if view.cursor:
        phases = {phase: lead.series[phase.series].at(view.cursor) or 0 for phase in phases}
    swatches = {phase: view.swatch(index, _PHASE_INKS[phase]) for index, phase in enumerate(phases)}
    return Panel(
        name=name,
        readings=readings,
        chart=Chart(
            curves=[view.curve(lead.timed_ms, 0, "s5")],
            x_range=step_range(run),
            include=(0,),
            log=view.log,
            fill=view.color,
            cursor=view.cursor,
        ),
        split=[(ms, swatches[phase]) for phase, ms in phases.items()],
        caption=[[swatches[phase], *muted(f" {phase} "), *text(_brief(ms))] for phase, ms in phases.items()],
        short_caption=[
            text(_SHORT_PHASES.get(phase, phase), _PHASE_INKS[phase]) + text(f" {_brief(ms)}")
            for phase, ms in phases.items()
        ],
    )


def single(name: str, unit: str, run: RunData, metrics: Metrics, view: View) -> Panel:
    """The chart of one series that has no place in the main panels."""
    series = run.lead.column(name)
    reading = _reading(series.at(view.cursor))
    return Panel(
        name=name,
        readings=[reading + muted(f" {unit}") if unit else reading, *_mode(view)],
        chart=Chart(
            curves=[view.curve(series, 0, "s2")], x_range=step_range(run), log=view.log, cursor=view.cursor
        ),
    )


def _abbreviated(name: str, names: list[str]) -> str:
    """Shortens trace_replay_dpo to dpo, if no other name ends so."""
    last = name.rpartition("_")[2]
    alike = [other for other in names if other.endswith(last)]
    return last if len(name) > 8 and len(alike) == 1 else name


def _reading(value: float | None) -> Line:
    return strong(number(value), "text" if value is None or math.isfinite(value) else "bad")


def _mode(view: View) -> list[Line]:
    return [muted(word) for word, on in (("log", view.log), ("smoothed", view.smooth)) if on]


def _brief(value_ms: float) -> str:
    return f"{value_ms:.{0 if value_ms >= 99.5 else 1 if value_ms >= 0.995 else 2}f}"
