"""What running a stored command again would do."""

import shlex
from collections.abc import Sequence

from gputui.config import environment
from gputui.data.meta import Meta
from gputui.plaintext import plain
from gputui.report.text.lines import Line, muted, strong, table, text, wrap

_MOST_LINES = 4


def commands(metas: Sequence[Meta], cells: int) -> list[Line]:
    """The commands, their folders and their stored variables. What is too long loses its middle."""
    parts = {
        "command": [shlex.join(meta.config.command or []) for meta in metas],
        "folder": [meta.cwd for meta in metas],
        "with": [_settings(meta) for meta in metas],
        "speed-ups": [",".join(meta.config.speedups) for meta in metas],
    }
    rows: list[list[Line]] = []
    for label, values in parts.items():
        distinct = [plain(value) for value in dict.fromkeys(values) if value]
        room = max(_MOST_LINES // max(len(distinct), 1), 1) * max(cells - 12, 20)
        style = strong if label == "command" else text
        rows += [[muted(label), style(_shortened(value, room))] for value in distinct]
    return [*table(rows, cells), [], *wrap(muted(_the_rest(metas)), cells)]


def _settings(meta: Meta) -> str:
    stored = environment.to_store(meta.variables or {})
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in stored.items())


def _shortened(value: str, room: int) -> str:
    return value if len(value) <= room else f"{value[: room // 3]}…{value[-(2 * room // 3) + 1 :]}"


def _the_rest(metas: Sequence[Meta]) -> str:
    if any(meta.variables is None for meta in metas):
        return "No variables were stored, so all come from this shell, CUDA_VISIBLE_DEVICES too."
    if any("CUDA_VISIBLE_DEVICES" not in (meta.variables or {}) for meta in metas):
        return "CUDA_VISIBLE_DEVICES stays unset, as it was. The other variables come from this shell."
    return "The other variables come from this shell."
