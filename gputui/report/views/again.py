"""What running a stored command again would do."""

import shlex
from collections.abc import Sequence

from gputui.config import environment
from gputui.data.meta import Meta
from gputui.plaintext import plain
from gputui.report.text.lines import Line, fit, muted, strong, table, text, wrap


def commands(metas: Sequence[Meta], cells: int) -> list[Line]:
    """Each command with its folder and its stored variables. Several get a short line for each part."""
    rows: list[list[Line]] = []
    for meta in metas:
        stored = environment.to_store(meta.variables or {})
        settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in stored.items())
        parts = [
            ("command", strong(plain(shlex.join(meta.config.command or [])))),
            ("folder", text(plain(meta.cwd))),
            ("with", text(plain(settings)) if settings else []),
        ]
        for label, line in parts:
            row = [muted(label), fit(line, 4 * cells if len(metas) == 1 else cells - 10)]
            if line and (label == "command" or row not in rows):
                rows.append(row)
    return [*table(rows, cells), *wrap(muted(_the_rest(metas)), cells)]


def _the_rest(metas: Sequence[Meta]) -> str:
    if any(meta.variables is None for meta in metas):
        return "No variables were stored, so all come from this shell, CUDA_VISIBLE_DEVICES too."
    if any("CUDA_VISIBLE_DEVICES" not in (meta.variables or {}) for meta in metas):
        return "CUDA_VISIBLE_DEVICES stays unset, as it was. The other variables come from this shell."
    return "The other variables come from this shell."
