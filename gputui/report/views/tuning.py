"""The result of `tune`: what was kept, how far that is from the limit, and what became of the rest."""

import re

from gputui.analysis.tuning.limit import SpeedLimit
from gputui.protocol.speedups import TRIED_BY_AUTO
from gputui.report.text.lines import Line, hanging, muted, strong, table, text, wrap
from gputui.report.views.speedups import ratio_text, times
from gputui.trials.tune.proof import USUAL_PAIRS
from gputui.trials.tune.result import LEFT_OUT, TOO_FEW_RUNS, Tried, TriedOutcome, TuneResult
from gputui.units import in_words, milliseconds, number, percent, plural, quantity

_OUTCOMES: dict[TriedOutcome, tuple[str, str]] = {
    "kept": ("✓ kept", "good"),
    "changes_results": ("✗ changes results", "bad"),
    "failed": ("✗ failed", "bad"),
    "no_gain": ("○ no gain", "text"),
    "not_tried": ("– not tried", "muted"),
}
_ABOUT_A_TRACKER = re.compile(r"(?i)mlflow|wandb")
_TRACKER_HINT = "If it works by itself, the cause may be that a trial's wandb and MLflow start empty."
_MORE_TIME = "A larger --budget may find more."
_WORTH_SAYING_S = 0.5
_WORTH_NAMING = 0.03
"""A share of a step."""


def headline(result: TuneResult, cells: int) -> list[Line]:
    if result.failure:
        hint = wrap(muted(_TRACKER_HINT), cells) if _ABOUT_A_TRACKER.search(result.failure) else []
        return (
            hanging(strong("✗ ", "bad"), strong("It cannot be tuned. ", "bad") + text(result.failure), cells)
            + hint
        )
    if not result.speedups:
        return wrap(_nothing_kept(result), cells)
    steps = f"{number(result.baseline_step_ms)} → {number(result.tuned_step_ms)} ms a step"
    if not (result.confirmed and result.interval):
        found = strong(f"About {times(result.speedup)} faster so far", "warn") + text(f": {steps}. ")
        return wrap(found + text("Not confirmed: it was stopped before the proof."), cells)
    low, high = (ratio_text(end, like=result.speedup) for end in result.interval)
    found = strong(f"{times(result.speedup)} faster", "good") + text(f" ({low} to {high}): {steps}. ")
    if result.steps_compared:
        return wrap(found + text(f"The losses agree over {result.steps_compared:,} steps."), cells)
    return wrap(found + text("Its results match the plain ones."), cells)


def so_far(result: TuneResult, cells: int) -> list[Line]:
    """What has been proved, while the search goes on."""
    return [*headline(result, cells), *wrap(muted("Run it:  ") + text(result.command or "", "accent"), cells)]


def _nothing_kept(result: TuneResult) -> Line:
    if result.baseline_step_ms is None:
        why = "It was stopped" if result.stopped else "The budget ended"
        return strong(f"{why} before the baseline had been timed.", "warn")
    so_far = (
        " before it was stopped" if result.stopped else " within the budget" if result.out_of_time else ""
    )
    step = f" A step takes {milliseconds(result.baseline_step_ms)}."
    hint = muted(f" {_MORE_TIME}") if result.out_of_time else []
    if any(row.name in TRIED_BY_AUTO and _is_unproved(row) for row in result.tried):
        hint += muted(" `gputui run --speedups auto` tries them in the real run.")
    return strong(f"No speed-up was proved{so_far}.") + text(step) + hint


def tried_table(result: TuneResult, cells: int) -> list[Line]:
    """What was kept comes first, the largest gain at the top. Those that were left out share a line."""
    left_out = [row for row in result.tried if row.outcome == "not_applicable" or row.reason == LEFT_OUT]
    needs_the_option = [row for row in result.tried if "--lower-precision" in row.reason]
    shown = [row for row in result.tried if row not in left_out + needs_the_option]
    shown.sort(key=lambda row: (list(_OUTCOMES).index(row.outcome), -(row.speedup or 0)))
    lines = table([_tried_row(row) for row in shown], cells, "llr")
    for outcome, words in (("not_tried", "– left out by --only: "), ("not_applicable", "– does not apply: ")):
        if names := [row.name for row in left_out if row.outcome == outcome and row.name != "cuda_graphs"]:
            lines += hanging(muted(words), muted(", ".join(names)), cells)
    if names := result.lower_precision:
        hint = f"`tune --lower-precision` also tries {' and '.join(names)}, which could gain more."
        lines += wrap(muted(hint), cells)
    return lines


def _is_unproved(tried: Tried) -> bool:
    return tried.outcome == "not_tried" and (bool(tried.speedup) or TOO_FEW_RUNS in tried.reason)


def _tried_row(tried: Tried) -> list[Line]:
    word, style = _OUTCOMES[tried.outcome]
    if _is_unproved(tried):
        word = "– not proved"
    return [
        text(word, style, bold=tried.outcome == "kept"),
        muted(tried.name) if style == "muted" else strong(tried.name),
        text(times(tried.speedup)) if tried.speedup else [],
        text(tried.reason) if style == "bad" else muted(tried.reason),
    ]


def what_is_left(limit: SpeedLimit, cells: int) -> list[Line]:
    """Where a step's time goes now, and what only a change to the script could gain."""

    def share(ms: float) -> str:
        return percent(100 * ms / limit.step_ms)

    parts = {"waiting for data": limit.data_ms, "pauses such as evaluations": limit.pause_ms}
    sentence = ""
    if limit.gpu_ms is not None:
        parts["Python and launches"] = limit.host_ms
        sentence = f"The GPU works for {milliseconds(limit.gpu_ms)} of a step, {share(limit.gpu_ms)}. "
    longest_first = sorted(parts.items(), key=lambda part: -part[1])
    if named := [
        f"{share(ms)} to {what}" for what, ms in longest_first if ms >= _WORTH_NAMING * limit.step_ms
    ]:
        sentence += f"A step loses {in_words(named)}."
    rows = [
        [
            muted("at most" if change.is_upper_bound else "about"),
            strong(times(change.speedup)),
            text(f"{change.what}."),
        ]
        for change in limit.changes
    ]
    return (wrap(text(sentence.strip()), cells) if sentence else []) + table(rows, cells, "rr")


def costs(result: TuneResult, cells: int, *more_rows: list[Line]) -> list[Line]:
    """What the speed-ups cost, and what the proof does not cover. Further rows line up with these."""
    if not result.speedups:
        return table(more_rows, cells)
    rows = [("start-up", _start_up(result))]
    if result.baseline_peak_mem_gb and result.tuned_peak_mem_gb:
        rows.append(
            (
                "peak VRAM",
                f"{number(result.baseline_peak_mem_gb)} → {quantity(result.tuned_peak_mem_gb, 'GB')}",
            )
        )
    remarks = {
        f"{plural(result.pairs, 'fresh run')} a side{', in turns' * (result.pairs > 1)}.": result.confirmed,
        "For so few, the error bar assumes the usual noise.": 0 < result.pairs < USUAL_PAIRS,
        "No evaluation or end of an epoch came within them.": result.epoch_ends_timed is False,
        "The baseline had cuDNN's attention off, which is slow at first.": result.baseline_avoids_cudnn,
        "A short trial cannot vouch for the final accuracy.": result.steps_compared or not result.confirmed,
    }
    rows.append(("proof", " ".join(remark for remark, applies in remarks.items() if applies)))
    if result.out_of_time:
        rows.append(("budget", f"It ended before the search did. {_MORE_TIME}"))
    return table([*([muted(name), text(detail)] for name, detail in rows), *more_rows], cells)


def _start_up(result: TuneResult) -> str:
    usual_s, first_s = result.startup_s or 0, result.first_startup_s or 0
    more = f"under {_WORTH_SAYING_S}" if usual_s < _WORTH_SAYING_S else number(usual_s, 2)
    message = f"{more} s more, which pays after {plural(max(result.pays_after_steps or 0, 1), 'step')}"
    if first_s > 1.5 * usual_s + 2:
        message += f"; the first compiling took {number(first_s, 2)} s"
    return message


def code(result: TuneResult) -> list[Line]:
    """The lines are never wrapped or indented, so that they can be copied."""
    return [text(line) for line in result.code.splitlines()]


def report(result: TuneResult, cells: int) -> list[Line]:
    lines = headline(result, cells)
    if result.baseline_step_ms is not None:
        lines += [[], *tried_table(result, cells)]
    if result.limit and (left := what_is_left(result.limit, cells)):
        lines += [[], *left]
    if result.command:
        lines += [[], *costs(result, cells), [], muted("Run it:  ") + strong(result.command, "accent")]
    if result.code:
        lines += [[], muted("Or put these lines at the top of the script:"), [], *code(result)]
    return lines
