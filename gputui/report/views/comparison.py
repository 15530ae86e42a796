"""A comparison as lines: the table of speeds and figures, what differs, and the notes."""

from gputui.analysis.compare import goals
from gputui.analysis.compare.comparison import Comparison, GroupResult
from gputui.analysis.compare.ranking import Ranking
from gputui.analysis.metrics.table import COMPARED, METRICS
from gputui.report.panels.panel import View, series_style
from gputui.report.text import marks
from gputui.report.text.lines import Line, fit, muted, strong, table, text, unstyled, width, wrap
from gputui.units import UNKNOWN, percent

_SCALING_PLACE = 40
"""Among the places that the metrics table gives to the other columns."""
_LONGEST_HEADING = 24
_OUTCOMES = {"faster": ("▲ faster", "good"), "slower": ("▼ slower", "bad"), "unclear": ("unclear", "muted")}


def _speed(row: GroupResult) -> Line:
    if row.outcome == "baseline":
        return text("baseline", "accent")
    if row.speedup is None:
        return text("died", "bad") if row.failures else muted(UNKNOWN)
    bar = f" {row.interval[0]:.2f}–{row.interval[1]:.2f} " if row.interval else " "
    verdict = text(*_OUTCOMES[row.outcome]) if row.interval else muted("no error bar")
    return strong(f"{row.speedup:.2f}×") + muted(bar) + verdict


def columns(comparison: Comparison) -> list[tuple[str, list[Line]]]:
    """The heading and the cells of each column that any group has a value for, most important first."""
    rows = comparison.groups
    units = {row.throughput_unit for row in rows if row.throughput_unit}
    unit = units.pop() if len(units) == 1 else "items/s"
    placed = [
        (column.place, column.heading.format(throughput_unit=unit), _metric_cells(comparison, key))
        for key, column in COMPARED.items()
        if column.heading and any(row.figures[key] is not None for row in rows)
    ]
    shares = [row.scaling_efficiency for row in rows]
    if any(shares):
        placed.append(
            (
                _SCALING_PLACE,
                "scaling",
                [text(percent(100 * share) if share else UNKNOWN) for share in shares],
            )
        )
    return [
        *([_ranked_column(comparison.ranking)] if comparison.ranking else []),
        ("speed", [_speed(row) for row in rows]),
        *((heading, cells) for _, heading, cells in sorted(placed, key=lambda entry: entry[0])),
        ("runs", [text(str(row.repeats or len(row.runs))) for row in rows]),
    ]


def _ranked_column(ranking: Ranking) -> tuple[str, list[Line]]:
    cells = []
    for index, entry in enumerate(ranking.entries):
        value = ranking.goal.format_value(entry.value)
        if index == ranking.best:
            cells.append(strong(f"{value} best", "good"))
        else:
            cells.append(muted(f"({value})") if entry.disqualification and entry.values else text(value))
    return unstyled(fit(text(ranking.goal.name), _LONGEST_HEADING)), cells


def row_order(comparison: Comparison) -> list[int]:
    """The groups' indices: the best first if a ranking was asked for, and else as they were given."""
    ranking = comparison.ranking
    return ranking.order if ranking and ranking.was_asked_for else list(range(len(comparison.groups)))


def speed_measure(comparison: Comparison) -> str:
    """What the column of speeds is measured by. It names an interval only if the column shows one."""
    if not any(row.interval for row in comparison.groups):
        return comparison.judged_on
    where = " where there are repeats" if comparison.lacks_an_error_bar else ""
    return f"{comparison.judged_on}, with its 95% interval{where}"


def method(comparison: Comparison) -> str:
    speed, ranking = f"Speed is by {speed_measure(comparison)}.", comparison.ranking
    if ranking is None:
        return speed
    goal = ranking.goal
    is_curve = goal.name != goals.LOSS and goal.name not in METRICS
    what = f"each run's {goal.direction} {goal.name}" if is_curve else f"the {goal.direction} {goal.name}"
    if ranking.best is None:
        return f"The first column has {what}. {speed}" if is_curve else speed
    return f"{comparison.groups[ranking.best].label} is best, by {what}. {speed}"


def _metric_cells(comparison: Comparison, key: str) -> list[Line]:
    column, reference = COMPARED[key], comparison.groups[comparison.baseline].figures[key]
    format_value = column.format_value or METRICS[key].format_value
    cells = []
    for row in comparison.groups:
        value = row.figures[key]
        cell = text(UNKNOWN if value is None else format_value(value))
        if column.shows_change and value and reference and row.speedup:
            change_pct = 100 * (value / reference - 1)
            if abs(change_pct) >= 0.5:
                cell = muted(f"{change_pct:+.0f}% ") + cell
        cells.append(cell)
    return cells


def figures(comparison: Comparison, cells: int, view: View) -> list[Line]:
    """The table of figures. Columns that do not fit go on in a second table below."""
    labels = [
        fit(view.key(i, series_style(i), f" {row.label}"), max(cells // 4, 12))
        for i, row in enumerate(comparison.groups)
    ]
    tables: list[list[list[Line]]] = []
    used = cells
    for head, column in columns(comparison):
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
    for index, (heads, *rows) in enumerate(tables):
        # The labels are on the left, and so are the ranking and the speed, which come first.
        left = 1 if index else 3 if comparison.ranking else 2
        align = ("l" * left).ljust(len(heads), "r")[: len(heads)]
        lines += [
            [],
            *table([heads, *(rows[i] for i in row_order(comparison))], cells, align, wrap_last=False),
        ]
    return lines[1:]


def differences(comparison: Comparison, cells: int) -> list[Line]:
    rows = []
    for key, values in comparison.shown_differences.items():
        line: Line = []
        for index in row_order(comparison):
            if line:
                line += muted(" | ")
            line += text(values[index] or UNKNOWN, series_style(index))
        rows.append([muted(key), line])
    return table(rows, cells) or [muted("No setting or version is known to differ.")]


def as_lines(comparison: Comparison, cells: int, view: View) -> list[Line]:
    return [
        *figures(comparison, cells, view),
        *wrap(muted(method(comparison)), cells),
        [],
        *differences(comparison, cells),
        *marks.warnings(comparison.all_notes, cells),
    ]
