"""Helpers that drive the real product."""

import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from gputui.recorder.launch import python_module
from gputui.runs import store
from gputui.runs.folder import RunFolder
from gputui.runs.run import Run

ROOT = Path(__file__).parent.parent
RECORDINGS = Path(__file__).parent / "recordings"
SCRIPTS = Path(__file__).parent / "scripts"
GPUTUI = python_module("gputui")
SMALL = {"layers": 1, "width": 32, "heads": 2, "seq_len": 16, "batch_size": 8, "lr": "1e-2"}


def sets(**settings):
    return [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]


def tiny(steps=120, **settings):
    """The arguments of a run on the CPU that takes a moment and passes."""
    settings = SMALL | {"checks.max_loss_ratio": 0.8} | settings
    return ["--preset", "tiny-gpt", "--device", "cpu", "--steps", str(steps), *sets(**settings)]


def gputui(*arguments, timeout=400, **options):
    command = [*GPUTUI, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def verdict_of(*arguments, code=None):
    done = (
        gputui("--json", *arguments)
        if str(arguments[0]).startswith("-")
        else gputui(arguments[0], "--json", *arguments[1:])
    )
    assert done.stdout, done.stderr
    verdict = strict_json(done.stdout)
    assert code in (None, done.returncode), (done.returncode, done.stdout[:3000], done.stderr[-3000:])
    return verdict


def script(name, *arguments):
    """The end of a command line that runs one of tests/scripts."""
    return ["--", sys.executable, str(SCRIPTS / f"{name}.py"), *map(str, arguments)]


def findings_of(verdict):
    return {finding["kind"]: finding["what"] for finding in verdict["findings"]}


def statuses(verdict):
    return {check["name"]: check["status"] for check in verdict["checks"]}


def series_of(verdict):
    rows = list(csv.DictReader(gputui("export", verdict["path"], "--to", "csv").stdout.splitlines()))
    return {key: [float(row[key]) for row in rows if row[key]] for key in rows[0]}


def wait_for(condition, timeout=90, describe=lambda: ""):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{describe()}"
        time.sleep(0.05)
    return result


def wait_for_steps(steps=5):
    """The newest run, once it has got so far."""
    run = Run(wait_for(lambda: store.scan()[0])[0])
    wait_for(lambda: (run.refresh(), run.lead.steps >= steps)[1], describe=lambda: vars(run))
    return run


def recorder_of(folder):
    def is_recorder(process):
        words = process.info["cmdline"] or []
        return str(folder.path) in words and any("gputui.recorder" in word for word in words)

    return wait_for(lambda: next(filter(is_recorder, psutil.process_iter(["cmdline"])), None))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Tmux:
    """A real terminal, on a tmux server of its own."""

    def __init__(self):
        self._folder = tempfile.mkdtemp()
        self._base = ["tmux", "-u", "-f", os.devnull, "-S", f"{self._folder}/socket"]

    def _run(self, *words):
        return subprocess.run([*self._base, *words], capture_output=True, text=True, check=False).stdout

    def start(self, *arguments, size=(100, 30)):
        words = shlex.join([*GPUTUI, *map(str, arguments)])
        command = f"unset COLUMNS LINES; {words}; echo exit code $?; sleep 600"
        self._run("new-session", "-d", "-x", str(size[0]), "-y", str(size[1]), "sh", "-c", command)

    def screen(self):
        return self._run("capture-pane", "-p")

    def press(self, *keys):
        self._run("send-keys", *keys)

    def expect(self, text, timeout=90):
        return wait_for(lambda: text in (screen := self.screen()) and screen, timeout, self.screen)

    def hang_up(self):
        server = self._run("display-message", "-p", "#{pid}").strip()
        process = psutil.Process(int(server)) if server else None
        self._run("kill-server")
        wait_for(lambda: process is None or is_gone(process))

    def close(self):
        self.hang_up()
        shutil.rmtree(self._folder)


def recording(name="qwen-smoke", edit=None, config=None):
    """A copy of a real run, not yet judged. `edit` may change a record, or return False to drop it."""
    path = store.root() / os.urandom(4).hex()
    shutil.copytree(RECORDINGS / name, path)
    (path / "verdict.json").unlink()
    meta = json.loads((path / "meta.json").read_text()) | {"id": path.name}
    if config:
        config(meta["config"])
    (path / "meta.json").write_text(json.dumps(meta))
    records = [json.loads(line) for line in (path / "events.0.jsonl").read_text().splitlines()]
    kept = [record for record in records if not edit or edit(record) is not False]
    (path / "events.0.jsonl").write_text("".join(json.dumps(record) + "\n" for record in kept))
    return RunFolder(path)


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


def watch_loops(folder, device, names):
    """For each loop of scripts/loops.py: what it saw bare and watched, and the rows that were recorded."""
    program = [sys.executable, str(SCRIPTS / "loops.py")]
    env = os.environ | {"GPUTUI_HOME": str(folder), "OMP_NUM_THREADS": "1"}
    bare = subprocess.Popen([*program, folder / "bare", device, *names], env=env, stdout=subprocess.DEVNULL)
    done = gputui("run", "--json", "--", *program, folder / "watched", device, *names, env=env)
    assert (bare.wait(), done.returncode) == (0, 0), done.stderr[-5000:]
    verdict = strict_json(done.stdout)
    rows = list(csv.DictReader(gputui("export", verdict["path"], "--to", "csv").stdout.splitlines()))
    loops = {}
    for lines in zip(
        *((folder / name).read_text().splitlines() for name in ("bare", "watched")), strict=True
    ):
        alone, watched = map(json.loads, lines)
        count = len(watched["loss"])
        loops[watched["name"]], rows = (alone, watched, rows[:count]), rows[count:]
    return verdict, loops, rows


def assert_recorded_as_it_ran(loop):
    alone, watched, rows = loop
    assert watched == alone
    for name in {"loss", "loss_1", "loss_2", "samples"} & set(watched):
        assert [float(row[name]) for row in rows] == pytest.approx(watched[name], rel=1e-5, abs=1e-4)
