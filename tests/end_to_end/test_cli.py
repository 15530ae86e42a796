"""The command line, and the installed package."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from gputui.runs import store
from support.commands import ROOT, gputui, series_of, tiny, verdict_of
from support.recordings import RECORDINGS, recording, rewriting

METRICS = {"steps", "initial_loss", "final_loss", "loss_decrease_pct", "all_grads_finite", "median_step_ms"}
METRICS |= {"p95_step_ms", "throughput", "throughput_unit", "peak_mem_gb", "model_load_s", "parameters"}
ENVIRONMENT = {"device", "compute_capability", "driver", "torch", "transformers", "python", "world_size"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--preset", "qwen-smok"], "Did you mean 'qwen-smoke'?"),
        (["--preset", "gone.yaml"], "no preset file at gone.yaml"),
        (["--preset", "tiny-gpt", "--set", "lr"], "KEY=VALUE"),
        (["--preset", "tiny-gpt", "--set", "engine=grahp"], "Did you mean 'graph'?"),
        (["--preset", "tiny-gpt", "--steps", "-3"], "at least 1"),
        (["--preset", "tiny-gpt", "--device", "gpu"], "auto, cpu, cuda"),
        (["--preste", "tiny-gpt"], "--preset"),
        (["--steps", "3"], "needs --preset"),
        (["--json", "runs"], "cannot come before"),
        ([], "needs a terminal"),
        (["show", "last"], "no runs yet"),
        (["--preset", "~nobody9/x.yaml"], "no preset file"),
        (["--preset", "x" * 300], "too long"),
        (["--preset", "tiny-gpt", "--name", "a\udcff"], "not valid UTF-8"),
        (["--preset", "ddp-mlp", "--nnodes", "2"], "--run-id"),
        (["--preset", "ddp-mlp", "--run-id", "../up"], "--run-id takes"),
        (["show", "/"], "is not a run"),
        (["export", "last", "--to", "pdf"], "csv"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2_and_makes_no_run(arguments, words):
    done = gputui(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert words in done.stderr
    assert store.scan() == ([], [])


@pytest.mark.forks("gputui", "torch")
def test_headless_relays_the_output_and_ends_with_plots_and_the_verdict(plant):
    plant("print('from the worker')")
    done = gputui(*tiny(), "--name", "mine")
    assert done.returncode == 0
    assert done.stderr.startswith("mine  ")
    assert (
        done.stdout.index("from the worker") < done.stdout.index("pass below") < done.stdout.index("✓ PASS")
    )
    assert "\x1b" not in done.stdout + done.stderr


def test_json_is_all_that_stdout_gets_and_has_the_promised_keys(plant):
    plant("print('from the worker')")
    done = gputui(*tiny(), "--json")
    verdict = json.loads(done.stdout)
    assert "from the worker" in done.stderr
    assert set(verdict) >= {
        "format",
        "id",
        "name",
        "path",
        "status",
        "passed",
        "headline",
        "cause",
        "findings",
    }
    assert set(verdict["checks"][0]) >= {"name", "status", "value", "limit", "detail"}
    assert set(verdict["metrics"]) >= METRICS
    assert set(verdict["environment"]) >= ENVIRONMENT
    with open(f"{verdict['path']}/verdict.json") as stored:
        assert json.load(stored) == verdict
    assert os.stat(verdict["path"]).st_mode & 0o077 == 0


def test_one_damaged_run_does_not_hide_the_others_and_can_be_removed():
    good, damaged, newer = recording(), recording(), recording()
    damaged.meta_path.write_text('{"format": 1, "id"')
    newer.meta_path.write_text('{"format": 2}')
    done = gputui("runs")
    assert good.meta.id in done.stdout
    assert "is damaged" in done.stderr
    assert "Upgrade gputui" in done.stderr
    assert gputui("rm", damaged.path.name).returncode == 0
    assert not damaged.path.exists()


def test_rm_removes_nothing_if_one_argument_is_wrong(tmp_path):
    first, second = recording(), recording()
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "meta.json").write_text("{}")
    for wrong in ("./work", "qwen-smoke", "nothing", store.root()):
        assert gputui("rm", first.meta.id, wrong).returncode == 2
    assert all(path.exists() for path in (first.path, second.path, tmp_path / "work"))


def test_csv_has_a_row_for_each_step_and_keeps_nan():
    folder = recording(edit=rewriting("loss", lambda step, value: "nan" if step == 50 else value))
    head, *rows = gputui("export", "last", "--to", "csv").stdout.splitlines()
    assert head.startswith("step,loss,step_ms,")
    assert {"lm_ce", "sdpo_jsd", "trace_replay_dpo", "grad_norm", "finite_grads", "peak_mem_gb"} < set(
        head.split(",")
    )
    assert (len(rows), rows[-1][:7]) == (50, "50,nan,")
    verdict = verdict_of("show", folder.path, code=0)
    assert series_of(verdict)["loss"][0] == verdict["metrics"]["initial_loss"]


def test_markdown_keeps_a_name_as_text(tmp_path):
    folder = recording()
    folder.meta_path.write_text(
        folder.meta_path.read_text().replace('"name": "qwen-smoke"', '"name": "[a](b)|<i>"')
    )
    assert gputui("export", "last", "--to", "markdown", "-o", "run.md").returncode == 0
    text = (tmp_path / "run.md").read_text()
    assert text.startswith(r"# \[a\](b)\|\<i\>: PASS")
    assert "| weights | skip |" in text


def test_text_is_ascii_where_the_terminal_is():
    done = gputui("show", RECORDINGS / "qwen-smoke", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.stdout.isascii()
    assert "+ PASS" in done.stdout
    assert "?" not in done.stdout


def test_doctor_reports_torch_and_the_store(home):
    results = {result["name"]: result for result in verdict_of("doctor", code=0)}
    assert results["torch"]["status"] == "ok"
    assert str(home) in results["runs"]["detail"]


def test_the_viewer_and_the_recorder_never_import_torch():
    code = """
import pathlib, sys, gputui
package = pathlib.Path(gputui.__file__).parent
training_side = ("gputui.work", "gputui.probe", "gputui.speedups", "gputui.capture", "gputui.torch_")
for file in package.rglob("*.py"):
    name = ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
    if not name.startswith(training_side) and "__main__" not in name:
        __import__(name)
print(sorted({"textual", "torch", "transformers"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "['textual']"


@pytest.mark.parametrize(
    "start",
    ["import gputui.tui.app", "from gputui.cli.commands.runs import runs; runs([], standalone_mode=False)"],
    ids=["the app", "gputui runs"],
)
def test_a_list_of_runs_does_not_wait_for_numpy(start):
    shutil.copytree(RECORDINGS / "tiny-gpt", store.root() / "0123abcd")
    code = f"import sys; {start}; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "False"


def test_the_built_wheel_finds_its_presets_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "-nw", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert "gputui/tui/app.tcss" in zipfile.ZipFile(wheel).namelist()
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run(pip, check=True, capture_output=True)
    shutil.copy(site / "gputui/_presets/tiny-gpt.yaml", site / "gputui/_presets/only-installed.yaml")
    env = os.environ | {"PYTHONPATH": str(site)}
    listed = subprocess.check_output([site / "bin/gputui", "presets", "--json"], env=env)
    shipped = {path.stem for path in (ROOT / "presets").glob("*.yaml")}
    assert {config["preset"] for config in json.loads(listed)} == shipped | {"only-installed"}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("sw", "sweep"),
        ("--preset hrm-t", "hrm-tiered"),
        ("--preset tiny-gpt --set batch", "batch_size="),
        ("sweep --preset tiny-gpt --vary engine=g", "engine=graph"),
        ("show qwen", "qwen-smoke"),
    ],
)
def test_the_shell_completes_commands_presets_settings_and_runs(typed, expected):
    recording()
    words = {"COMP_WORDS": f"gputui {typed}", "COMP_CWORD": str(len(typed.split()))}
    done = gputui(env=os.environ | words | {"_GPUTUI_COMPLETE": "bash_complete"})
    assert done.stdout == f"plain,{expected}\n"
