"""Profiles as lines: the split of a step, time by kind of work and by module, operators and Python calls."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from gputui.analysis.metrics import speedups
from gputui.analysis.metrics.measure import measure
from gputui.data.run import RunData
from gputui.events import Call, ModuleTime, Operator, Profile
from gputui.protocol.kernels import KernelKind, is_an_operator, kind_of
from gputui.report.panels.panel import View, series_style, stacked_bar
from gputui.report.text.lines import Line, fit, flow, gap, join, meter, muted, strong, table, text, wrap
from gputui.runs.run import Run
from gputui.units import UNKNOWN, milliseconds, number, percent

_PART_STYLES = {"computation": "s4", "communication": "s2", "copies": "s3", "idle": "muted"}
ORDERS: dict[str, Callable[[Operator], float | str]] = {
    "self device": lambda row: -row.self_device_ms,
    "device": lambda row: -row.device_ms,
    "self CPU": lambda row: -row.self_cpu_ms,
    "CPU": lambda row: -row.cpu_ms,
    "calls": lambda row: -row.calls,
    "name": lambda row: row.name.lower(),
}
_LISTED_IN_TEXT = 8
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


def orders(profile: Profile, *, kernels: bool) -> list[str]:
    """The sort orders that the rows have figures for. In a graph's replay, operators have no device time."""
    on_device = sum(row.self_device_ms for row in profile.operators if row.kernel == kernels)
    if kernels:
        return ["self device", "calls", "name"]
    return list(ORDERS)[0 if on_device else 2 :]


def steps_of(profile: Profile) -> str:
    first, last = profile.first_step, profile.first_step + profile.steps - 1
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def usual_step_ms(run: RunData) -> float | None:
    """What a profiled step would have taken unprofiled. It is not known once the speed-ups have changed."""
    return measure(run).median_step_ms if speedups.settled_profile(run) else None


def split(profile: Profile, usual_ms: float | None, cells: int, view: View) -> list[Line]:
    parts = [
        (ms, view.swatch(index, _PART_STYLES.get(part, "text")), part)
        for index, (part, ms) in enumerate(profile.split_ms.items())
    ]
    legend = [
        [swatch, *muted(f" {part} "), *strong(percent(profile.share_pct(part) or 0))]
        + (muted(f" {milliseconds(ms)}") if cells >= 100 else [])
        for ms, swatch, part in parts
    ]
    lines = [stacked_bar([(ms, swatch) for ms, swatch, _ in parts], cells), *flow(legend, cells, 3)]
    working_pct = profile.working_pct(usual_ms)
    if usual_ms and working_pct is not None and sum(profile.split_ms.values()) > 1.1 * usual_ms:
        message = f"The profiler slows the host. Of a usual step of {milliseconds(usual_ms)}, "
        lines += wrap(muted(f"{message}{percent(100 - working_pct)} is idle."), cells)
    return lines


def operators(
    profile: Profile, cells: int, order: str, query: str = "", *, kernels: bool, kind: str | None = None
) -> list[Line]:
    """A table of the operators or kernels whose names have all the words. Times are ms a step."""
    rows = sorted((row for row in profile.operators if row.kernel == kernels), key=ORDERS[order])
    if kind:
        rows = [row for row in rows if kind_of_row(row) == kind]
    shown = [name for name in orders(profile, kernels=kernels) if name != "name"]
    main = ORDERS[order if order in shown else shown[0]]
    largest = max((-float(main(row)) for row in rows), default=0) or 1
    heads = [strong(f"{name} ▾", "accent") if name == order else muted(name) for name in shown]
    body = [[*heads, [], strong("name ▾", "accent") if order == "name" else muted("name")]]
    for row in rows:
        if all(word in row.name.lower() for word in query.lower().split()):
            figures = [_figure(-float(ORDERS[name](row)), name) for name in shown]
            bar = meter(-float(main(row)) / largest, _meter_cells(cells), "s4" if kernels else "s1")
            body.append([*figures, bar, text(short_name(row.name))])
    return table(body, cells, "r" * len(shown), wrap_last=False)


def _figure(value: float, name: str) -> Line:
    if name == "calls":
        return text(f"{value:,.0f}" if value >= 10 or value.is_integer() else f"{value:.1f}")
    return _ms(value)


def unfolded(calls: Sequence[Call], folded: Collection[int]) -> list[int]:
    """The indices of the calls that no folded one hides."""
    visible, hidden_below = [], None
    for index, call in enumerate(calls):
        if hidden_below is None or call.depth <= hidden_below:
            visible.append(index)
            hidden_below = call.depth if index in folded else None
    return visible


def tree(calls: Sequence[Call], folded: Collection[int], cells: int) -> list[Line]:
    """A table of the calls that are in view. The user's own code stands out."""
    whole_ms = max((call.ms for call in calls), default=0) or 1
    rows = [[muted("ms a step"), [], muted("function")]]
    for index in unfolded(calls, folded):
        call = calls[index]
        branches = index + 1 < len(calls) and calls[index + 1].depth > call.depth
        sign = muted(("▸ " if index in folded else "▾ ") if branches else "  ")
        name = join([strong(call.name, "accent") if call.own else text(call.name), muted(call.where)])
        indent = gap(min(call.depth, cells // 3))
        rows.append([text(number(call.ms)), meter(call.ms / whole_ms, 8), indent + sign + name])
    return table(rows, cells, "r", wrap_last=False)


def compared(
    profiles: Sequence[Profile], labels: Sequence[str], baseline: int, cells: int, most: int | None = None
) -> list[Line]:
    """A column for each profile, with the largest changes from the baseline first."""
    on_device = all(profile.has_kernels for profile in profiles)
    # A graph's kernels belong to no operator, so where there is one only kernels can be matched.
    kernels = on_device and any(
        sum(
            row.self_device_ms
            for row in profile.operators
            if not row.kernel and row.name.startswith("aten::")
        )
        < 0.5 * sum(row.self_device_ms for row in profile.operators if row.kernel)
        for profile in profiles
    )
    times = [_times(profile, on_device=on_device, kernels=kernels) for profile in profiles]

    def changes(name: str) -> list[float]:
        return [by_name.get(name, 0) - times[baseline].get(name, 0) for by_name in times]

    names = sorted(
        {name for by_name in times for name in by_name}, key=lambda n: (-max(map(abs, changes(n))), n)
    )
    what = f"{'kernel' if kernels else 'operator'}: self {'device' if on_device else 'CPU'} ms a step"
    heads = [fit(text(label, series_style(index)), 18) for index, label in enumerate(labels)]
    rows = [[*heads, muted(what)]]
    for name in names[:most]:
        row = [
            _change(change) + (text(f"{by_name[name]:.3f}") if name in by_name else muted(UNKNOWN))
            for by_name, change in zip(times, changes(name), strict=True)
        ]
        rows.append([*row, text(short_name(name))])
    return table(rows, cells, "r" * len(profiles), wrap_last=False)


def _change(change_ms: float) -> Line:
    if abs(change_ms) < 0.0005:
        return []
    return text(f"{change_ms:+.3f} ", "bad" if change_ms > 0 else "good")


def _times(profile: Profile, *, on_device: bool, kernels: bool) -> dict[str, float]:
    times: dict[str, float] = {}
    for row in profile.operators:
        if row.kernel == kernels and (ms := row.self_device_ms if on_device else row.self_cpu_ms):
            times[row.name] = times.get(row.name, 0) + ms
    return times


def torch_profiles(runs: Sequence[Run]) -> list[Profile]:
    """The torch profile of each run, or none at all unless every run has one."""
    found = [profile for run in runs if (profile := run.lead.profiles.get("torch"))]
    return found if len(found) == len(runs) else []


def summary(run: Run, cells: int, view: View) -> list[Line]:
    """A run's profiles in brief, for the text report."""
    lines: list[Line] = []
    if profile := run.lead.profiles.get("torch"):
        kernels = profile.has_kernels
        top = operators(profile, cells, orders(profile, kernels=kernels)[0], kernels=kernels)
        lines += [strong("Profile", "accent") + muted(f"  {steps_of(profile)}, in ms a step")]
        lines += [*split(profile, usual_step_ms(run), cells, view), []]
        lines += [*kinds_table(profile, cells), []]
        if profile.modules:
            lines += [*modules_table(profile, cells)[: _LISTED_IN_TEXT + 1], []]
        lines += [*top[: _LISTED_IN_TEXT + 1], []]
    if (profile := run.lead.profiles.get("python")) and profile.calls:
        large = [call for call in profile.calls if call.ms >= 0.1 * profile.calls[0].ms]
        lines += [strong("Python", "accent") + muted(f"  {steps_of(profile)}"), *tree(large, (), cells), []]
    if run.folder.profiles.is_dir():
        lines.append(muted("Profile files are in ") + text(str(run.folder.profiles)))
    return lines


class KindRow(NamedTuple):
    kind: str
    ms: float
    largest: str
    """The name of its kernel or operator that takes the most time."""


def kind_of_row(row: Operator) -> str | None:
    """The kind of work that a row of a profile does.

    None for a range that does no work of its own. An older profile has only the names to go by.
    """
    if row.kind or not (row.kernel or is_an_operator(row.name)):
        return row.kind
    return kind_of(row.name, kernel=row.kernel)


def kinds(profile: Profile) -> list[KindRow]:
    """The kernels' time or, on a CPU, the operators' own. The largest kind comes first, and the rest last."""
    by_kind: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for row in profile.operators:
        if row.kernel == profile.has_kernels and (kind := kind_of_row(row)):
            by_kind[kind].append((row.self_device_ms if row.kernel else row.self_cpu_ms, row.name))
    times = profile.kinds_ms or {kind: sum(ms for ms, _ in rows) for kind, rows in by_kind.items()}
    rows = [KindRow(kind, ms, max(by_kind[kind], default=(0, ""))[1]) for kind, ms in times.items() if ms > 0]
    return sorted(rows, key=lambda row: (row.kind == KernelKind.OTHER, -row.ms))


def short_name(name: str) -> str:
    return re.sub(r"^void |at::native::|\(anonymous namespace\)::|c10::", "", name)


def kinds_table(profile: Profile, cells: int) -> list[Line]:
    rows = kinds(profile)
    whole_ms, what = sum(row.ms for row in rows), "kernel" if profile.has_kernels else "operator"
    body = [[muted("ms"), muted("share"), [], muted("kind"), muted(f"its largest {what}")]]
    for kind, ms, largest in rows:
        share = [text(percent(100 * ms / whole_ms)), meter(ms / whole_ms, _meter_cells(cells), "s4")]
        body.append([_ms(ms), *share, strong(str(kind)), muted(short_name(largest))])
    return table(body, cells, "rr", wrap_last=False)


def modules_table(profile: Profile, cells: int, query: str = "", *, merged: bool = True) -> list[Line]:
    """Each module's time without that of its parts. `merged` adds up those of numbered blocks."""
    groups: dict[tuple[str, str], list[ModuleTime]] = defaultdict(list)
    parents = {module.name.rpartition(".")[0] for module in profile.modules}
    for module in profile.modules:
        path = f"{module.name}." if module.name in parents else module.name
        groups[(_BLOCK_NUMBER.sub("*", path) if merged else path).rstrip("."), module.type].append(module)
    whole_ms = sum(row.ms for row in kinds(profile)) or 1
    body = [[muted("forward"), muted("backward"), muted("share"), [], muted("module")]]
    for (pattern, kind), group in sorted(
        groups.items(), key=lambda item: -sum(module.ms for module in item[1])
    ):
        name = group[0].name if len(group) == 1 else pattern
        share = sum(module.ms for module in group) / whole_ms
        if all(word in f"{name} {kind}".lower() for word in query.lower().split()):
            about = ("" if kind == name else kind) + (f" x{len(group)}" if len(group) > 1 else "")
            times = [
                _ms(sum(module.forward_ms for module in group)),
                _ms(sum(module.backward_ms for module in group)),
            ]
            bar = meter(share, _meter_cells(cells), "s1")
            body.append([*times, text(percent(100 * share)), bar, join([text(name), muted(about)])])
    return table(body, cells, "rrr", wrap_last=False)


def _ms(ms: float) -> Line:
    return text(f"{ms:,.3f}") if ms >= 0.0005 else muted("0")


def _meter_cells(cells: int) -> int:
    return 16 if cells >= 110 else 6
