"""A comparison as lines, as Markdown and as overlaid charts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gputui.analysis.comparison import Comparison, Row
from gputui.report.chart import Chart, Curve
from gputui.report.export import escape, markdown_table
from gputui.report.lines import Line, fit, hanging, muted, strong, table, text, unstyled, width
from gputui.report.panel import Panel, View, series_ink
from gputui.runs.run import Run
from gputui.runs.series import Series
from gputui.units import GB, UNKNOWN, count, milliseconds, number, percent, quantity

MAX_CURVES = 8
_OUTCOMES = {"faster": ("▲ faster", "good"), "slower": ("▼ slower", "bad"), "unclear": ("unclear", "muted")}


def _speed(row: Row) -> Line:
    if row.outcome == "baseline":
        return text("baseline", "accent")
    if row.speedup is None:
        return text("died", "bad") if row.failures else muted(UNKNOWN)
    bar = f" {row.interval[0]:.2f}–{row.interval[1]:.2f} " if row.interval else " "
    verdict = text(*_OUTCOMES[row.outcome]) if row.interval else muted("no error bar")
    return strong(f"{row.speedup:.2f}×") + muted(bar) + verdict


def _columns(comparison: Comparison) -> list[tuple[str, list[Line]]]:
    """Those that any group has a value for, most important first."""
    rows = comparison.groups
    base = rows[comparison.baseline]
    units = {row.throughput_unit for row in rows if row.throughput_unit}
    figures: list[tuple[str, str, Callable[[float | None], str], bool]] = [
        (next(iter(units)) if len(units) == 1 else "items/s", "throughput", count, False),
        ("step", "median_step_ms", milliseconds, False),
        ("VRAM", "peak_mem_gb", lambda gb: quantity(gb, "GB"), True),
        ("scaling", "scaling_efficiency", lambda share: percent(100 * share) if share else UNKNOWN, False),
        ("computing", "computation_pct", lambda pct: UNKNOWN if pct is None else percent(pct), False),
        ("loss", "final_loss", number, False),
        ("J/step", "energy_per_step_j", number, True),
    ]
    columns = [("speed", [_speed(row) for row in rows])]
    for head, name, spell, relative in figures:
        values, reference = [getattr(row, name) for row in rows], getattr(base, name)
        if any(value is not None for value in values):
            changes = [
                100 * (v / reference - 1) if relative and v and reference and row.speedup else 0
                for v, row in zip(values, rows, strict=True)
            ]
            cells = [
                muted(f"{c:+.0f}% ") * (abs(c) >= 0.5) + text(spell(v))
                for v, c in zip(values, changes, strict=True)
            ]
            columns.append((head, cells))
    return [*columns, ("runs", [text(str(row.repeats)) for row in rows])]


def figures(comparison: Comparison, cells: int, view: View) -> list[Line]:
    """Columns that do not fit go on in a second table below."""
    labels = [
        fit(view.key(i, series_ink(i), f" {row.label}"), max(cells // 4, 12))
        for i, row in enumerate(comparison.groups)
    ]
    tables: list[list[list[Line]]] = []
    used = cells
    for head, column in _columns(comparison):
        needed = max(map(width, [text(head), *column])) + 2
        if used + needed > cells:
            if head == "runs" and tables:
                break
            tables.append([[[]], *([label] for label in labels)])
            used = max(map(width, labels))
        for row, cell in zip(tables[-1], [muted(head), *column], strict=True):
            row.append(cell)
        used += needed
    lines: list[Line] = []
    for index, rows in enumerate(tables):
        align = "l" + "lr"[bool(index)] + "r" * (len(rows[0]) - 2)
        lines += [[], *table(rows, cells, align, wrap_last=False)]
    return lines[1:]


def differences(comparison: Comparison, cells: int) -> list[Line]:
    rows = [
        [
            muted(key),
            [
                span
                for i, v in enumerate(values)
                for span in muted(" | ") * bool(i) + text(v or UNKNOWN, series_ink(i))
            ],
        ]
        for key, values in comparison.differences.items()
    ]
    return table(rows, cells) or [muted("The settings and versions are the same.")]


def notes(comparison: Comparison, cells: int) -> list[Line]:
    return [line for note in comparison.notes for line in hanging(strong("! ", "warn"), text(note), cells)]


def as_lines(comparison: Comparison, cells: int, view: View) -> list[Line]:
    method = muted(f"Speed is by {comparison.judged_on}, with its 95% interval.")
    return [
        *figures(comparison, cells, view),
        method,
        [],
        *differences(comparison, cells),
        *notes(comparison, cells),
    ]


def as_markdown(comparison: Comparison) -> str:
    heads, columns = zip(*_columns(comparison), strict=True)
    labels = [row.label for row in comparison.groups]
    body = [
        [label, *map(unstyled, row)] for label, row in zip(labels, zip(*columns, strict=True), strict=True)
    ]
    changed = [
        [key, *(value or UNKNOWN for value in values)] for key, values in comparison.differences.items()
    ]
    blocks = [
        markdown_table(["", *heads], body),
        f"Speed is by {comparison.judged_on}, with its 95% interval.",
        markdown_table(["Differs", *labels], changed) if changed else "",
        "\n".join(f"- {escape(note)}" for note in comparison.notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def overlays(runs: Sequence[Run], view: View, *, by_time: bool) -> list[Panel]:
    runs = runs[:MAX_CURVES]
    on_gpu = any(len(run.lead.series["peak_mem_gb"]) or run.used_cards for run in runs)

    def panel(
        name: str, unit: str, pick: Callable[[Run], Series], *, sampled: bool = False, scale: float = 1
    ) -> Panel:
        curves = [
            _placed(view.curve(pick(run), index, series_ink(index), scale=scale), run, sampled, by_time)
            for index, run in enumerate(runs)
        ]
        if not any(len(curve.x) for curve in curves):
            return Panel(name=name, why_empty="None of these runs has it.")
        end = max(float(curve.x.max(initial=0)) for curve in curves)
        include = () if name == "Loss" else (0, 100) if unit == "%" else (0,)
        chart = Chart(
            curves=curves, x_range=(0, end), seconds=by_time, include=include, log=view.log and not sampled
        )
        return Panel(name=name, readings=[muted(unit)] if unit else [], chart=chart)

    def busy(run: Run) -> Series:
        return run.used_cards[0].series["busy_pct"] if run.used_cards else Series()

    first = [
        panel("Loss", "", lambda run: run.lead.series["loss"]),
        panel("Step time", "ms", lambda run: run.lead.timed_ms),
    ]
    if on_gpu:
        vram = panel("VRAM", "GB at peak", lambda run: run.lead.series["peak_mem_gb"])
        return [*first, vram, panel("GPU busy", "%", busy, sampled=True)]
    ram = panel("RAM", "GB", lambda run: run.nodes[0].series["ram_bytes"], sampled=True, scale=1 / GB)
    return [*first, ram, panel("CPU", "%", lambda run: run.nodes[0].series["cpu_pct"], sampled=True)]


def _placed(curve: Curve, run: Run, sampled: bool, by_time: bool) -> Curve:
    """From the axis that it was recorded on to the one asked for."""
    if not (sampled or by_time):
        return curve
    steps, times = run.lead.series["time"].outline()
    if len(steps) < 2:
        return replace(curve, x=curve.x[:0], y=curve.y[:0])
    if not sampled:
        return replace(curve, x=np.interp(curve.x, steps, times) - times[0])
    during = (curve.x >= times[0]) & (curve.x <= times[-1])
    x = curve.x[during] - times[0] if by_time else np.interp(curve.x[during], times, steps)
    return replace(curve, x=x, y=curve.y[during])
