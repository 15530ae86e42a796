"""What a run was: its command, its folder and its code."""

import shlex

from gputui.analysis.verdict import Verdict
from gputui.report.text import marks
from gputui.report.text.lines import Line, fit, hanging, muted, table, text
from gputui.runs.folder import RunFolder

_COMMIT_DIGITS = 10
_MOST_COMMAND_LINES = 3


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
    if len(lines) > _MOST_COMMAND_LINES and not whole_command:
        lines = lines[:_MOST_COMMAND_LINES]
        lines[-1] = fit(lines[-1], cells - 2) + muted(" …")
    if speedups := known.get("speed-ups"):
        lines += hanging(muted("  with "), text(f"--speedups {speedups}"), cells)
    if process := known.get("process"):
        lines += hanging(muted("  as "), muted(f"process {process}"), cells)
    if folder := known.get("folder"):
        commit = f" at commit {known['commit']}" if "commit" in known else ""
        room = max(cells - len(commit) - len("  in "), 12)
        shown = folder if len(folder) <= room else f"…{folder[1 - room :]}"
        lines += table([[muted("  in " + shown + commit)]], cells)
    return lines


def notify_failures(folder: RunFolder, cells: int) -> list[Line]:
    """They are no part of the verdict, which is what the command was given."""
    return marks.warnings(folder.notify_failures(), cells)
