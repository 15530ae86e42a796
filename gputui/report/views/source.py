"""Where a run came from, as lines: its command, its folder and its code, and what a rerun would use."""

import shlex
from collections.abc import Sequence

from gputui.analysis.verdict import Verdict
from gputui.config import environment
from gputui.data.meta import Meta
from gputui.plaintext import plain
from gputui.protocol.speedups import AUTO
from gputui.report.text.lines import Line, fit, hanging, muted, shortened, strong, table, text, wrap

_COMMIT_DIGITS = 10
_MAX_COMMAND_LINES = 3
_MAX_LINES = 4


def facts(verdict: Verdict, *, in_full: bool = False) -> list[tuple[str, str]]:
    """The label and the text of all that is known. A built-in workload runs none of the user's code."""
    source, digits = verdict.source, None if in_full else _COMMIT_DIGITS
    if process := verdict.config.process:
        whose = f"{process.pid}, of {process.user}" if process.user else str(process.pid)
        seen = {"command": shlex.join(process.command), "process": whose, "folder": process.cwd}
        return [(label, value) for label, value in seen.items() if value]
    if verdict.config.file:
        return [("file", verdict.config.file)]
    if verdict.config.has_built_in_workload:
        return []
    state = {True: ", dirty", False: ", clean", None: ""}[source.dirty]
    known = {
        "command": shlex.join(source.command or verdict.config.command or []),
        "speed-ups": ",".join(verdict.environment.speedups),
        "folder": source.cwd,
        "commit": source.commit and source.commit[:digits] + state,
        "script": source.script_sha256 and f"{source.script}, SHA-256 {source.script_sha256[:digits]}",
    }
    return [(label, value) for label, value in known.items() if value]


def summary(verdict: Verdict, cells: int, *, whole_command: bool = True) -> list[Line]:
    """The command as a shell shows it, and below that where it ran and at which commit."""
    known = dict(facts(verdict))
    lines = hanging(muted("$ "), text(known["command"]), cells) if "command" in known else []
    if len(lines) > _MAX_COMMAND_LINES and not whole_command:
        lines = lines[:_MAX_COMMAND_LINES]
        lines[-1] = fit(lines[-1], cells - 2) + muted(" …")
    if speedups := _how_sped_up(verdict):
        lines += hanging(muted("  with "), text(speedups), cells)
    if process := known.get("process"):
        lines += hanging(muted("  as "), muted(f"process {process}"), cells)
    if folder := known.get("folder"):
        commit = f" at commit {known['commit']}" if "commit" in known else ""
        spare = max(cells - len(commit) - len("  in "), 12)
        shown = folder if len(folder) <= spare else f"…{folder[1 - spare :]}"
        lines += table([[muted("  in " + shown + commit)]], cells)
    return lines


def _how_sped_up(verdict: Verdict) -> str:
    asked, used = verdict.config.speedups, ",".join(verdict.environment.speedups)
    if AUTO in asked:
        return f"--speedups {','.join(asked)}"
    return used and (f"--speedups {used}" if asked else f"{used}, from gputui.speed_up()")


def rerun_details(metas: Sequence[Meta], cells: int) -> list[Line]:
    """The commands, their folders and their stored variables. What is too long loses its middle."""
    parts = {
        "command": [shlex.join(meta.config.command or []) for meta in metas],
        "folder": [meta.cwd for meta in metas],
        "with": [_stored_variables(meta) for meta in metas],
        "speed-ups": [",".join(meta.config.speedups) for meta in metas],
    }
    rows: list[list[Line]] = []
    for label, values in parts.items():
        distinct = [plain(value) for value in dict.fromkeys(values) if value]
        spare = max(_MAX_LINES // max(len(distinct), 1), 1) * max(cells - 12, 20)
        styled = strong if label == "command" else text
        rows += [[muted(label), styled(shortened(value, spare))] for value in distinct]
    return [*table(rows, cells), [], *wrap(muted(_other_variables(metas)), cells)]


def _stored_variables(meta: Meta) -> str:
    stored = environment.to_store(meta.variables or {})
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in stored.items())


def _other_variables(metas: Sequence[Meta]) -> str:
    if any(meta.variables is None for meta in metas):
        return "No variables were stored, so all come from this shell, CUDA_VISIBLE_DEVICES too."
    if any("CUDA_VISIBLE_DEVICES" not in (meta.variables or {}) for meta in metas):
        return "CUDA_VISIBLE_DEVICES stays unset, as it was. The other variables come from this shell."
    return "The other variables come from this shell."
