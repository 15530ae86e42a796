"""A torch profile in groups: its time by kind of work, and by module."""

import re
from collections import defaultdict
from typing import NamedTuple

from gputui.events import Operator, Profile
from gputui.events.profiles import ModuleTime
from gputui.protocol.kernels import KernelKind, is_an_operator, kind_of
from gputui.report.text.lines import Line, join, meter, muted, strong, table, text
from gputui.units import percent

_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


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


def modules_table(profile: Profile, cells: int, words: str = "", *, merged: bool = True) -> list[Line]:
    """Each module's time without that of its parts. `merged` adds up those of numbered blocks."""
    groups: dict[tuple[str, str], list[ModuleTime]] = defaultdict(list)
    parents = {module.name.rpartition(".")[0] for module in profile.modules}
    for module in profile.modules:
        path = f"{module.name}." if module.name in parents else module.name
        groups[(_BLOCK_NUMBER.sub("*", path) if merged else path).rstrip("."), module.type].append(module)
    whole_ms = sum(row.ms for row in kinds(profile)) or 1
    body = [[muted("forward"), muted("backward"), muted("share"), [], muted("module")]]
    for (pattern, kind), group in sorted(groups.items(), key=lambda item: -sum(one.ms for one in item[1])):
        name, share = group[0].name if len(group) == 1 else pattern, sum(one.ms for one in group) / whole_ms
        if all(word in f"{name} {kind}".lower() for word in words.lower().split()):
            about = ("" if kind == name else kind) + (f" x{len(group)}" if len(group) > 1 else "")
            times = [_ms(sum(one.forward_ms for one in group)), _ms(sum(one.backward_ms for one in group))]
            bar = meter(share, _meter_cells(cells), "s1")
            body.append([*times, text(percent(100 * share)), bar, join([text(name), muted(about)])])
    return table(body, cells, "rrr", wrap_last=False)


def _ms(ms: float) -> Line:
    return text(f"{ms:,.3f}") if ms >= 0.0005 else muted("0")


def _meter_cells(cells: int) -> int:
    return 16 if cells >= 110 else 6
