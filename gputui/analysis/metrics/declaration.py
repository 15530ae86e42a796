"""The types in which table.py declares a metric: its label, unit, formula and column."""

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from gputui.config.kinds import Kind
from gputui.units import milliseconds, quantity

if TYPE_CHECKING:
    from gputui.analysis.metrics.measurer import Measurer
    from gputui.analysis.metrics.table import Metrics

Value = TypeVar("Value")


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
    label: str
    """Its name among the verdict's figures. With none it is only in the JSON and the exports."""
    unit: str
    compute: "Callable[[Measurer], Any]"
    text: "Callable[[Metrics], str | None] | None"
    """Writes the figure, where that takes more than the value and the unit. None from it hides the figure."""
    labels_by_kind: Mapping[Kind, str]
    column: Column | None

    def format_value(self, value: float) -> str:
        return milliseconds(value) if self.unit == "ms" else quantity(value, self.unit)


def metric(
    label: str,
    unit: str,
    compute: "Callable[[Measurer], Value]",
    *,
    text: "Callable[[Metrics], str | None] | None" = None,
    labels_by_kind: Mapping[Kind, str] | None = None,
    column: Column | None = None,
    default: Callable[[], Value | None] = lambda: None,
) -> Value:
    """A field of Metrics. `default` gives its value in a verdict that was stored without it."""
    declared = Metric(label, unit, compute, text, labels_by_kind or {}, column)
    return cast(Value, field(default_factory=default, metadata={Metric: declared}))
