"""A week of bad luck: cut files, floods and crowds."""

import json
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gputui import events
from gputui.analysis.judge import judge
from gputui.errors import UsageError
from gputui.report.views.whole_run import report
from gputui.runs import store
from gputui.runs.folder import RunFolder
from gputui.runs.run import Run
from gputui.tui.app import GpuTui
from support.commands import GPUTUI, gputui, script, series_of, verdict_of
from support.processes import recorder_of, wait_for_steps
from support.recordings import RECORDINGS, recording
from support.screens import sees

pytestmark = pytest.mark.forks("gputui", "torch")

SEEDED = settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
UNTIL_TOLD = """
import gputui, os, time
step = 0
while not os.path.exists("enough"):
    gputui.step(step := step + 1)
    time.sleep(0.01)
"""


def python(source, *arguments):
    return ["--", sys.executable, "-c", source, *arguments]


def test_a_store_that_cannot_be_written_is_named(monkeypatch):
    monkeypatch.setenv("GPUTUI_HOME", "/dev/null/home")
    done = gputui("run", "--", "true")
    assert (done.returncode, "Set GPUTUI_HOME" in done.stderr) == (2, True)


@SEEDED
@given(st.sampled_from(["events.0.jsonl", "meta.json", "verdict.json"]), st.floats(0, 1, exclude_max=True))
def test_a_file_cut_off_at_any_byte_keeps_what_came_before_and_never_makes_a_pass(name, share):
    folder, whole = RunFolder(recording().path), (RECORDINGS / "qwen-smoke" / name).read_bytes().rstrip()
    kept = whole[: int(share * len(whole))]
    (folder.path / name).write_bytes(kept)
    if name == "meta.json":
        with pytest.raises(UsageError, match="is damaged"):
            Run(folder)
        return
    run = Run(folder)
    verdict = run.verdict()
    assert report(run, verdict, 80, color=False)
    assert verdict.status == ("passed" if name == "verdict.json" else "interrupted")
    lines = (
        kept.split(b"\n")[:-1]
        if name == "events.0.jsonl"
        else folder.events_path(0).read_bytes().split(b"\n")
    )
    steps = [step for line in lines if b'"steps"' in line for step in json.loads(line)["step"]]
    assert run.lead.steps == max(steps, default=0)


ODD = st.sampled_from(
    [None, -1, 0, 10**30, 1e308, -1e308, "nan", "-inf", "", "[b]\x1b[2J", [], {}, [0], True]
)


@settings(SEEDED, max_examples=150)
@given(st.sampled_from(["qwen-smoke", "script-syncs", "gpu-check"]), st.randoms(use_true_random=False), ODD)
def test_any_value_in_any_field_of_a_record_still_gives_a_report(name, random, odd):
    records = [json.loads(line) for line in (RECORDINGS / name / "events.0.jsonl").read_text().splitlines()]
    kind = random.choice(sorted({record["type"] for record in records}))
    holder = record = random.choice([record for record in records if record["type"] == kind])
    while True:
        key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.8):
            break
        holder = holder[key]
    holder[key] = odd
    folder = recording(name)
    folder.events_path(0).write_text("".join(json.dumps(record) + "\n" for record in records))
    run = Run(folder)
    assert run.damaged_lines == (events.decode(json.dumps(record).encode()) is None)
    assert report(run, judge(run), 100, color=True)


def test_a_newer_format_asks_for_an_upgrade_and_hides_no_other_run():
    newer, known = recording(), recording()
    newer.meta_path.write_text('{"format": 2}')
    done = gputui("runs")
    assert (known.path.name in done.stdout, "Upgrade gputui" in done.stderr) == (True, True)
    assert gputui("show", newer.path).returncode == 2


def test_eight_runs_at_once_keep_to_themselves():
    source = "import gputui, sys\nfor _ in range(200): gputui.step(float(sys.argv[1]))"
    viewers = [
        subprocess.Popen([*GPUTUI, "run", "--json", *python(source, str(number))], stdout=subprocess.PIPE)
        for number in range(8)
    ]
    for number, viewer in enumerate(viewers):
        run = Run(RunFolder(Path(json.loads(viewer.communicate()[0])["path"])))
        assert list(run.lead.series["loss"].y) == [number] * 200


@pytest.mark.forks()
async def test_a_killed_app_leaves_the_run_and_two_viewers_can_watch_it(terminal):
    terminal.start("run", *python(UNTIL_TOLD))
    terminal.expect("● running")
    run = wait_for_steps()
    app = recorder_of(run.folder).parent()
    assert UNTIL_TOLD in app.cmdline()
    app.kill()
    psutil.wait_procs([app], 10)
    terminal.hang_up()
    terminal.start("show")
    async with GpuTui(run.folder).run_test() as pilot:
        await sees(pilot, "● running")
        terminal.expect("● running")
        await pilot.press("s", "y")
        await sees(pilot, "STOPPED")
    terminal.expect("STOPPED")


async def test_a_flood_of_binary_output_is_kept_and_shown_as_plain_text():
    flood = """
import gputui, os, random, sys
junk = random.Random(0).randbytes(10**6).replace(b"\\n", b"").ljust(10**6)
for step in range(100):
    sys.stdout.buffer.write(junk)
    gputui.step(1.0)
sys.stdout.buffer.write(b"\\n\\x1b[2J\\x1b]0;title\\x07[bold]the end[/]")
"""
    folder = store.find(gputui("run", "--detach", *python(flood)).stdout.strip())
    async with GpuTui(folder).run_test() as pilot:
        await sees(pilot, "✓ PASS")
        await pilot.press("o")
        assert "\x1b" not in await sees(pilot, "[bold]the end[/]")
    assert folder.output_path().stat().st_size > 10**8
    folder.output_path().unlink()


def test_secrets_stay_out_of_the_folder_and_the_exports_and_the_folder_is_private(monkeypatch):
    monkeypatch.setenv("SOME_SECRET", "from-the-environment")
    command = script("matmul", "cpu", 12, "--api-key=from-the-line")
    verdict = verdict_of("run", "--profile", "python", *command, code=0)
    folder = Path(verdict["path"])
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode()
    assert "from-the" not in stored + gputui("export", "last", "--to", "markdown").stdout
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_an_exception_that_repeats_a_secret_is_masked_in_the_records_and_every_export(monkeypatch):
    monkeypatch.setenv("HF_KEY", "from-the-environment")
    source = "import os, sys; raise ValueError(f\"{sys.argv[2]} and {os.environ['HF_KEY']} are wrong\")"
    verdict = verdict_of("run", *python(source, "--db_pass", "from-the-line"))
    assert "*** and *** are wrong" in verdict["headline"]
    stored = [path.read_text() for path in Path(verdict["path"]).iterdir() if path.name != "output.log"]
    exports = [gputui("export", "last", "--to", kind).stdout for kind in ("markdown", "text", "html")]
    assert ["from-the" in text for text in stored + exports] == [False] * (len(stored) + 3)


def test_a_workload_gets_a_secret_parameter_that_is_not_stored():
    Path("mine.py").write_text("def build(params, device):\n    raise ValueError(params['hf_token'][::-1])")
    Path("mine.yaml").write_text("workload: mine.py:build\nsteps: 2\nparams: {hf_token: swordfish}")
    verdict = verdict_of("--preset", "mine.yaml", "--device", "cpu", code=3)
    assert "hsifdrows" in verdict["headline"]
    assert not any("swordfish" in path.read_text() for path in Path(verdict["path"]).iterdir())


def test_a_name_that_looks_like_a_formula_stays_text_in_csv():
    verdict = verdict_of("run", *python("import gputui; gputui.step(1); gputui.log(**{'=1+1': 2})"))
    assert "'=1+1" in series_of(verdict)


def test_the_app_is_ascii_where_the_terminal_is(terminal, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    terminal.start("show", recording().path)
    screens = [terminal.expect("Verdict")]
    terminal.press("v")
    screens.append(terminal.expect("Step time"))
    assert all(screen.isascii() and "\\u" not in screen and screen.count("?") < 3 for screen in screens)
