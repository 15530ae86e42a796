"""A run's status in one line: the live screen's header, the headless progress line and the row of checks."""

import time
from typing import NamedTuple

from gputui.analysis.failure import stalls
from gputui.analysis.metrics import logged, loss
from gputui.analysis.metrics import progress as progress_of
from gputui.analysis.metrics.summaries import VAL_LOSS
from gputui.analysis.verdict import Check, Verdict
from gputui.data.run import RunData
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.protocol.stages import StageName
from gputui.report.text import marks
from gputui.report.text.lines import (
    Line,
    fit,
    fit_parts,
    gap,
    join,
    meter,
    muted,
    spread,
    strong,
    text,
    width,
)
from gputui.units import card_name, clock, number, percent, plural


def stage(run: RunData) -> str:
    current = run.lead.stage
    if run.is_stopping:
        return stopping(run)
    if current is None:
        if run.traits.is_attached:
            return "looking for its loss"
        return "starting" if run.traits.has_worker else "waiting for the first step"
    description = f"{current.name} {current.detail}".strip()
    if current.done_bytes is not None:
        total_bytes = current.total_bytes
        description += f", {min(current.done_bytes, total_bytes or current.done_bytes) / 1e6:,.0f}"
        description += f" of {total_bytes / 1e6:,.0f} MB" if total_bytes else " MB"
    return description


def stopping(run: RunData) -> str:
    """What a stop is waiting for."""
    record = run.stopping
    if record is None or record.grace_s == 0 or not run.traits.has_own_exit_code:
        return "stopping"
    if record.grace_s is None:
        return f"stopping: it has had {record.signal}, and may take its time to save"
    return f"stopping: it has {clock(max(record.t + record.grace_s - time.time(), 0))} left to save and leave"


def stop_line(run: RunData, cells: int) -> Line:
    if run.traits.is_attached:
        return fit(text("● ending the watch; the process goes on", "warn"), cells)
    return spread(text(f"● {stopping(run)}", "warn"), strong("k", "accent") + muted(" kill at once"), cells)


def prompt_line(prompt: str, cells: int) -> Line:
    return spread(strong("It asks  ", "warn") + text(prompt), strong("i", "accent") + muted(" answer"), cells)


def waiting_for(run: RunData, what: str, *, with_stage: bool = False) -> str:
    if not run.live:
        return f"No {what} was recorded."
    description = stage(run)
    return f"{description[0].upper()}{description[1:]}…" if with_stage else f"No {what} yet."


class ProgressText(NamedTuple):
    """How far a run is. A total that is only inferred has a ~, and so has its time."""

    share: float | None
    epoch: str
    steps: str
    eta: str


def progress_text(run: RunData) -> ProgressText:
    steps, total, epoch = run.lead.steps, progress_of.total(run), progress_of.epoch(run)
    about = "~" if total and total.is_estimate else ""
    epoch_words = f"epoch {epoch.number:,}" if epoch else ""
    if epoch and epoch.total and epoch.total >= epoch.number:
        epoch_words += f"/{about}{epoch.total:,}"
    if total:
        left_s = progress_of.seconds_to(run, total.steps)
        eta = "" if left_s is None else f"eta {about}{clock(left_s)}"
        return ProgressText(steps / total.steps, epoch_words, f"{steps:,}/{about}{total.steps:,}", eta)
    left_s = progress_of.seconds_to(run, epoch.last_step) if epoch and epoch.last_step else None
    if epoch and epoch.last_step and epoch.steps and left_s is not None and run.live:
        # The news of an epoch may come before the steps that lead up to it.
        epoch_words += f" at {percent(max(100 - 100 * (epoch.last_step - steps) / epoch.steps, 0))}"
        return ProgressText(None, epoch_words, f"step {steps:,}", f"epoch ends in ~{clock(left_s)}")
    return ProgressText(None, epoch_words, f"step {steps:,}", "")


def identity(run: RunData, verdict: Verdict) -> list[Line]:
    """What ran, and on what. A fallback comes early, so that it is the last to be cut off."""
    where = verdict.environment
    device = "CPU" if where.device_kind == "cpu" else card_name(where.device or "").removesuffix(" HBM3")
    fell_back = where.engine == "eager" and run.has_notice(Topic.ENGINE_FALLBACK)
    return [
        strong(verdict.name, "accent"),
        muted(f"process {verdict.config.process.pid}") if verdict.config.process else [],
        text("random weights", "warn") if where.weights == "random" else [],
        text("eager fallback", "warn") if fell_back else [],
        text(f"sped up: {','.join(where.speedups)}", "good") if where.speedups else [],
        text(device) if device else [],
        text(f"{where.world_size} ranks") if (where.world_size or 1) > 1 else [],
        muted(where.engine) if where.engine and not fell_back else [],
        muted(where.dtype) if where.dtype else [],
    ]


def short_identity(run: RunData, verdict: Verdict, cells: int, *more: Line) -> Line:
    """As much of `identity` as fits. That a run is sped up is said even where the names have no room."""
    name, *rest = filter(None, identity(run, verdict))
    if (speedups := verdict.environment.speedups) and width(join([name, rest[0]])) > cells:
        rest[0] = text(plural(len(speedups), "speed-up"), "good")
        name = fit(name, max(cells - width(rest[0]) - 2, 4))
    return fit_parts([name, *rest, *more], cells)


def header(run: RunData, verdict: Verdict, cells: int) -> Line:
    current, now = run.lead.stage, progress_text(run)
    share = now.share
    state = marks.status_mark(verdict.status)
    if verdict.status != "running":
        timing = "" if verdict.metrics.duration_s is None else clock(verdict.metrics.duration_s)
    else:
        timing = now.eta or clock(time.time() - run.meta.created)
        if run.is_stopping:
            state = strong("● stopping", "warn")
        elif stalls.ongoing(run):
            state = strong("! stalled", "warn")
        elif current and current.name != StageName.TRAINING:
            state = strong(f"● {current.name}", "accent")
            if current.done_bytes is not None and current.total_bytes:
                share = current.done_bytes / current.total_bytes
    counted = [muted(now.epoch) if now.epoch else [], text(now.steps)] if run.lead.steps else []
    right = join([*counted, muted(timing), state])
    left = short_identity(run, verdict, cells - width(right) - 2)
    spare = min(cells - width(left) - width(right) - 4, 40)
    if share is not None and spare >= 4:
        right = meter(share, spare, marks.STATUSES[verdict.status].style) + gap(2) + right
    return spread(left, right, cells)


def progress(run: RunData) -> Line:
    """The progress line of a headless run."""
    return join(progress_parts(run))


def progress_parts(run: RunData) -> list[Line]:
    lead, now = run.lead, progress_text(run)
    if not lead.steps or run.is_stopping:
        return [strong(run.meta.name, "accent"), muted(stage(run))]
    value, step_ms = loss.late(run), lead.series[StepSeries.STEP_MS].last
    validation = logged.curves(run).get(VAL_LOSS)
    return [
        strong(run.meta.name, "accent"),
        meter(now.share, 16) if now.share is not None else [],
        text(f"step {now.steps.removeprefix('step ')}"),
        muted(now.epoch) if now.epoch else [],
        text(f"loss {number(value)}") if value is not None else [],
        text(f"val {number(validation.last)}") if validation else [],
        text(f"{number(step_ms)} ms") if step_ms is not None else [],
        muted(now.eta) if now.eta else [],
    ]


def check_strip(checks: list[Check], cells: int) -> Line:
    """The checks on one line. Where not all fit, failures come first and skipped ones are only counted."""
    line = join(map(marks.check_mark, checks))
    if width(line) <= cells:
        return line
    skipped = [check for check in checks if check.status == "skip" and not check.pending]
    rest = sorted(
        (check for check in checks if check not in skipped),
        key=lambda check: (check.status != "fail", check.pending),
    )
    for count in range(len(rest), 0, -1):
        more = muted(f"+{len(rest) - count}") if count < len(rest) else []
        counted = muted(f"– {len(skipped)} skipped") if skipped else []
        line = join([*map(marks.check_mark, rest[:count]), more, counted])
        if width(line) <= cells:
            break
    return line
