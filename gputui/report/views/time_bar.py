"""The stacked bar that splits a step's time into data, forward, backward and the rest."""

from typing import NamedTuple

from gputui.protocol.series import Phase
from gputui.report.panels.panel import View, stacked_bar
from gputui.report.text.lines import Line, Span, flow, join, muted, text, width

_STYLES = {
    Phase.DATA: "s3",
    Phase.FORWARD: "s1",
    Phase.BACKWARD: "s2",
    Phase.OPTIMIZER: "s4",
    Phase.EVALUATION: "s6",
    Phase.CHECKPOINT: "s7",
    Phase.OTHER: "muted",
}
_SHORT = {
    Phase.FORWARD: "fwd",
    Phase.BACKWARD: "bwd",
    Phase.OPTIMIZER: "opt",
    Phase.EVALUATION: "eval",
    Phase.CHECKPOINT: "save",
}
_MAX_IN_SHORT = 4
_MIN_BAR_CELLS = 12


class TimeBar(NamedTuple):
    parts: list[tuple[float, Span]]
    legend: list[Line]
    short_legend: list[Line]
    """Of the largest parts."""


def of_shares(time_pct: dict[str, float], view: View) -> TimeBar:
    shares = {phase: time_pct[phase] for phase in Phase if time_pct.get(phase, 0) >= 0.5}
    return _bar(shares, {phase: f"{pct:.0f}%" for phase, pct in shares.items()}, view)


def of_a_step(parts_ms: dict[Phase, float], view: View) -> TimeBar:
    return _bar(parts_ms, {phase: _brief(ms) for phase, ms in parts_ms.items()}, view)


def lines(time_pct: dict[str, float] | None, cells: int, view: View) -> list[Line]:
    """The bar beside its legend, if the legend leaves it room."""
    bar = of_shares(time_pct or {}, view)
    legend = join(bar.legend)
    spare = cells - width(legend) - 2
    if not legend or spare < _MIN_BAR_CELLS:
        return flow(bar.legend, cells)
    return [join([stacked_bar(bar.parts, spare), legend])]


def _bar(sizes: dict[Phase, float], labels: dict[Phase, str], view: View) -> TimeBar:
    swatches = {phase: view.swatch(index, _STYLES[phase]) for index, phase in enumerate(sizes)}
    largest = sorted(sizes, key=sizes.__getitem__)[-_MAX_IN_SHORT:]
    return TimeBar(
        [(size, swatches[phase]) for phase, size in sizes.items()],
        [[swatches[phase], *muted(f" {phase} "), *text(labels[phase])] for phase in sizes],
        [
            text(_SHORT.get(phase, phase), _STYLES[phase]) + text(f" {labels[phase]}")
            for phase in sizes
            if phase in largest
        ],
    )


def _brief(value_ms: float) -> str:
    return f"{value_ms:.{0 if value_ms >= 99.5 else 1 if value_ms >= 0.995 else 2}f}"
