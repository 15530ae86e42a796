"""Where the VRAM went: its parts as a bar, and the modules and lines that hold the most."""

from itertools import zip_longest

from gputui.analysis.verdict import Verdict
from gputui.report.panels.panel import View, stacked_bar
from gputui.report.text.lines import Line, Span, flow, meter, muted, pad, strong, table, text
from gputui.units import number

_STYLES = {"weights": "s1", "gradients": "s2", "optimizer": "s3", "activations": "s4", "cached": "muted"}
_LISTED = 6
_TWO_ACROSS_FROM = 90


def swatches(view: View) -> dict[str, Span]:
    return {part: view.swatch(index, style) for index, (part, style) in enumerate(_STYLES.items())}


def title(verdict: Verdict) -> str:
    return "VRAM when it ran out, in GB" if _ran_out(verdict) else "VRAM, in GB"


def details(verdict: Verdict, cells: int, view: View) -> list[Line]:
    """What held the VRAM, after running out or a memory profile. Other runs show that in their panel."""
    split, lines = verdict.metrics.memory_gb, []
    if split and (_ran_out(verdict) or verdict.metrics.memory_by_line_gb):
        marks = swatches(view)
        legend = [[marks[part], *muted(f" {part} "), *strong(number(gb))] for part, gb in split.items()]
        lines += [
            stacked_bar([(gb, marks[part]) for part, gb in split.items()], cells),
            *flow(legend, cells, 3),
        ]
    return lines + _largest_allocations(verdict, cells)


def _ran_out(verdict: Verdict) -> bool:
    return verdict.cause is not None and verdict.cause.kind == "oom"


def _largest_allocations(verdict: Verdict, cells: int) -> list[Line]:
    by_module, by_line = verdict.metrics.memory_by_module_gb, verdict.metrics.memory_by_line_gb
    if not (by_module and by_line):
        return []
    if cells < _TWO_ACROSS_FROM:
        return [[], *_ranking("module", by_module, cells), [], *_ranking("line", by_line, cells)]
    half = cells // 2
    pairs = zip_longest(_ranking("module", by_module, half - 2), _ranking("line", by_line, half))
    return [[], *(pad(left or [], half) + (right or []) for left, right in pairs)]


def _ranking(heading: str, sizes_gb: dict[str, float], cells: int) -> list[Line]:
    largest_gb = max(sizes_gb.values()) or 1
    rows = [[muted("GB"), [], muted(heading)]]
    for name, size_gb in list(sizes_gb.items())[:_LISTED]:
        rows.append([text(number(size_gb)), meter(size_gb / largest_gb, 8, "s4"), text(name)])
    return table(rows, cells, "r", wrap_last=False)
