"""The panels that run along the steps: the loss, the step time, and any other series."""

import math

from gputui.analysis.checks.training import loss_target
from gputui.analysis.summary import decrease_pct
from gputui.report import marks, status
from gputui.report.chart import Chart
from gputui.report.lines import Line, muted, strong, text
from gputui.report.panel import Panel, View, series_ink
from gputui.runs.run import PHASES, UNTIMED, Run
from gputui.runs.verdict import Metrics
from gputui.units import milliseconds, number, percent

_PHASE_INKS = dict(zip(PHASES, ("s3", "s1", "s2", "s4", "muted"), strict=True))
_SHORT_PHASES = {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}
_SHOWN_ELSEWHERE = {
    *("loss", "step_ms", "time", "finite_grads", "peak_mem_gb", "allocated_gb", "reserved_gb"),
    *("tflops", "products", "wrong_products", "device_tier_gb", "host_tier_gb", "moved_gb"),
    *("val_loss", "printed_step", "unfinished_loss", "samples", "skipped", "alloc_retries"),
    *UNTIMED,
    *(f"{phase}_ms" for phase in PHASES),
}


def step_range(run: Run) -> tuple[float, float]:
    """To the planned end, so the curve grows to the right, unless that would leave it a sliver."""
    steps = run.lead.steps
    return 0, max(steps, min(run.config.steps or 0, max(4 * steps, 50)) if run.live else 0)


def loss(run: Run, metrics: Metrics, view: View) -> Panel:
    series = run.lead.series
    if not (len(series["loss"]) or len(series["val_loss"])):
        return Panel(name="Loss", why_empty=status.waiting_for(run, "loss", with_stage=True))
    initial, value = series["loss"].first, series["loss"].at(view.cursor)
    readings = [_reading(value)]
    if (drop_pct := decrease_pct(initial, value)) is not None and drop_pct != 0:
        arrow, ink = ("▼", "good") if drop_pct > 0 else ("▲", "warn")
        readings.append(text(f"{arrow} {percent(abs(drop_pct))}", ink))
    names = ["loss", *(run.lead.facts.channels or ())] if view.channels else ["loss"]
    names += ["val_loss"] * bool(len(series["val_loss"]))
    inks = [series_ink(index) for index in range(len(names))]
    limit = loss_target(run)
    legend = (
        list(
            enumerate(
                zip(inks, ["total" if run.lead.facts.channels else "train", *names[1:]], names, strict=True)
            )
        )
        if len(names) > 1
        else []
    )
    return Panel(
        name="Loss",
        readings=readings + _mode(view),
        chart=Chart(
            curves=[view.curve(series[name], index, inks[index]) for index, name in enumerate(names)],
            x_range=step_range(run),
            log=view.log,
            limit=(limit, f"pass below {number(limit)}") if limit is not None else None,
            cursor=view.cursor,
        ),
        caption=[
            view.key(i, ink, label, number(series[name].at(view.cursor))) for i, (ink, label, name) in legend
        ],
        short_caption=[view.key(i, ink, _abbreviated(label, names)) for i, (ink, label, _) in legend],
    )


def step_time(run: Run, metrics: Metrics, view: View) -> Panel:
    lead, name = run.lead, "Latency" if run.config.kind == "inference" else "Step time"
    if not len(lead.series["step_ms"]):
        return Panel(name=name, why_empty=status.waiting_for(run, name.lower()))
    step = view.cursor or lead.series["step_ms"].span[1]
    readings = [strong(milliseconds(lead.series["step_ms"].at(step)))]
    readings += [text(mark, "warn") for mark in UNTIMED if lead.series[mark].exactly_at(step)]
    if not len(lead.timed_ms):
        return Panel(name=name, readings=readings, why_empty="Warm-up steps are not charted.")
    readings += [
        muted("median ") + text(number(metrics.median_step_ms)),
        muted("p95 ") + text(number(metrics.p95_step_ms)),
        text(marks.throughput(metrics)) if metrics.throughput else [],
    ]
    if metrics.median_step_ms and metrics.median_step_ms >= 999.5:
        readings[-3:-1] = [muted("median ") + text(milliseconds(metrics.median_step_ms))]
    if metrics.mfu_pct:
        readings.append(muted("MFU ") + text(percent(metrics.mfu_pct)))
    phases = metrics.phase_ms
    if view.cursor:
        phases = {phase: lead.series[f"{phase}_ms"].at(view.cursor) or 0 for phase in phases}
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


def other_series(run: Run) -> list[str]:
    """The names of the series that have no place in the main panels."""
    hidden = _SHOWN_ELSEWHERE | set(run.lead.facts.channels or ())
    return [name for name, series in run.lead.series.items() if name not in hidden and len(series)]


def other(name: str, run: Run, metrics: Metrics, view: View) -> Panel:
    series = run.lead.series[name]
    return Panel(
        name=name,
        readings=[_reading(series.at(view.cursor)), *_mode(view)],
        chart=Chart(
            curves=[view.curve(series, 0, "s2")], x_range=step_range(run), log=view.log, cursor=view.cursor
        ),
    )


def _abbreviated(name: str, names: list[str]) -> str:
    """trace_replay_dpo as dpo, if no other name ends so."""
    last = name.rpartition("_")[2]
    return last if len(name) > 8 and sum(other.endswith(last) for other in names) == 1 else name


def _reading(value: float | None) -> Line:
    return strong(number(value), "text" if value is None or math.isfinite(value) else "bad")


def _mode(view: View) -> list[Line]:
    return [muted(word) for word, on in (("log", view.log), ("smoothed", view.smooth)) if on]


def _brief(value_ms: float) -> str:
    return f"{value_ms:.{0 if value_ms >= 99.5 else 1 if value_ms >= 0.995 else 2}f}"
