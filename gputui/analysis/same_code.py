"""Whether runs had the same code. What a run did not record is no difference."""

from collections.abc import Sequence

from gputui.analysis.verdict import Provenance, Verdict
from gputui.units import in_words

_DIGITS = 10
_PARTS = {"commit": "the commit", "script hash": "the script", "uncommitted": "the uncommitted changes"}


def differences(verdicts: Sequence[Verdict]) -> dict[str, list[str | None]]:
    """Each part of the code that is not the same for all, with a short hash for each run."""
    # A built-in workload runs none of the code in the working folder.
    sources = [Provenance() if v.config.has_built_in_workload else v.source for v in verdicts]
    columns = {
        "commit": [source.commit for source in sources],
        "script hash": [source.script_sha256 for source in sources],
        "uncommitted": [None if s.dirty is None else s.changes_sha256 or "none" for s in sources],
    }
    return {
        part: [value and value[:_DIGITS] for value in column]
        for part, column in columns.items()
        if len(set(column) - {None}) > 1
    }


def what_differs(verdicts: Sequence[Verdict]) -> str | None:
    """Names what differs in the runs' code, such as "the commit and the script"."""
    return in_words([_PARTS[part] for part in differences(verdicts)]) or None
