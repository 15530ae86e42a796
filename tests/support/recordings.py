"""Recorded runs, and ways to write a fault into one."""

import json
import os
import shutil
from pathlib import Path

from gputui import events
from gputui.config.presets import of_command
from gputui.config.resolve import resolve
from gputui.data.meta import Meta
from gputui.data.run import RunData
from gputui.runs import store
from gputui.runs.folder import RunFolder

RECORDINGS = Path(__file__).parents[1] / "recordings"


def recording(name="qwen-smoke", edit=None, config=None):
    """A copy of a real run, not yet judged. `edit` may change a record, or return False to drop it."""
    path = store.root() / os.urandom(4).hex()
    shutil.copytree(RECORDINGS / name, path)
    (path / "verdict.json").unlink()
    meta = json.loads((path / "meta.json").read_text()) | {"id": path.name}
    if config:
        config(meta["config"])
    (path / "meta.json").write_text(json.dumps(meta))
    if edit:
        kept = [record for record in records_of(name) if edit(record) is not False]
        # Or a healthy twin would stay silent for no better reason than a misspelt name.
        assert kept != records_of(name), "the edit changes nothing"
        (path / "events.0.jsonl").write_text("".join(json.dumps(record) + "\n" for record in kept))
    return RunFolder(path)


def live(name):
    """A recording that has not ended, and whose heartbeat this process holds."""
    folder = recording(name, lambda record: record["type"] != "exit")
    folder.claim(0)
    return folder


def records_of(name):
    return [json.loads(line) for line in (RECORDINGS / name / "events.0.jsonl").read_text().splitlines()]


def written(config, *records):
    """A run in memory that has these records and has ended well. A record is a dict without its time."""
    run = RunData(Meta(format=1, id="a", name="a", created=0, gputui="0", cwd=".", config=config), "a")
    for record in [*records, {"type": "exit", "code": 0}]:
        run.apply(events.decode(events.to_json({"t": 1} | record)))
    return run


def steps(from_log=False, **series):
    """A `steps` record that starts at step 1."""
    count = len(next(iter(series.values())))
    return {"type": "steps", "step": list(range(1, count + 1)), "series": series, "from_log": from_log}


def command(*words, **changes):
    return resolve(of_command(words or ["python", "train.py"]), changes)


def check_statuses(verdict):
    return {check.name: check.status for check in verdict.checks}


def rewriting(name, change):
    """An edit that passes each value of a series through `change(step, value)`."""

    def edit(record):
        if column := record.get("series", {}).get(name):
            column[:] = [
                None if value is None else change(step, value)
                for step, value in zip(record["step"], column, strict=True)
            ]

    return edit


def replacing(kind, **fields):
    """An edit that replaces fields of the records of a type that have the first of them."""

    def edit(record):
        if record["type"] == kind and next(iter(fields)) in record:
            record.update(fields)

    return edit


def both(*edits):
    return lambda record: all(edit(record) is not False for edit in edits)
