"""`gputui run`: what passes through, and what is said when a command dies."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from gputui.protocol.series import StepSeries
from gputui.report.panels.pages import pages
from gputui.report.panels.panel import View
from gputui.runs import store
from gputui.runs.run import Run
from gputui.tui.app import GpuTui
from support.commands import GPUTUI, ROOT, SCRIPTS, gputui, series_of, statuses, torchrun, verdict_of
from support.processes import is_gone, recorder_of, wait_for, wait_for_steps
from support.screens import sees

pytestmark = pytest.mark.forks("gputui", "torch")

# No optimizer, whose import would double each test's time.
LOOP = """
import os, signal, sys, time
import pacing, torch
weight = torch.ones(1, requires_grad=True)
for step in range(1, 21):
    loss = (weight / step).sum()
    if step == 12:
        {}
    loss.backward()
"""


# A sitecustomize that removes one of torch's attributes once torch has run, before the probe looks for it.
WITHOUT = """
from importlib.machinery import SourceFileLoader
execute = SourceFileLoader.exec_module
def exec_module(loader, torch):
    execute(loader, torch)
    if torch.__name__ == "torch":
        del {}
SourceFileLoader.exec_module = exec_module
"""
HOOKS_LEFT = """
from gputui.protocol.frames import is_probes
from torch.optim import optimizer
from torch.nn.modules import module
owners = [torch, torch.autograd, torch.optim.Optimizer, torch.amp.GradScaler, torch.cuda.CUDAGraph]
owners += [torch.utils.data.dataloader._BaseDataLoaderIter, torch.autograd.profiler.profile]
functions = [value for owner in owners for value in vars(owner).values() if type(value) is type(lambda: 0)]
functions += optimizer._global_optimizer_pre_hooks.values()
functions += optimizer._global_optimizer_post_hooks.values()
functions += module._global_forward_pre_hooks.values()
print("hooks left:", [one.__name__ for one in functions if is_probes(one.__code__.co_filename)])
"""


@pytest.fixture
def script(tmp_path):
    shutil.copy(SCRIPTS / "pacing.py", tmp_path)

    def write(source):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        return ["--", sys.executable, "train.py"]

    return write


@pytest.mark.parametrize(
    ("fault", "code", "kind", "words"),
    [
        ("loss = loss * float('nan')", 1, "nan", "The loss became NaN at step 12"),
        ("torch.empty(2**50)", 1, "oom", "at step 12: it asked for 4,503,599.63 GB (train.py, line 8)"),
        ("sys.excepthook = print; torch.ones(2) @ torch.ones(3)", 1, "exception", "(train.py, line 8)"),
        (
            "pacing.wait_until_recorded(11); os.kill(os.getpid(), 9)",
            137,
            "signal",
            "SIGKILL ended it at step 12. That is often",
        ),
        ("(loss * float('nan')).backward(); os._exit(0)", 1, "nan", "The loss became NaN at step 12"),
        ("sys.exit(7)", 7, "exception", "exited with code 7 at step 12"),
    ],
)
def test_why_it_died(script, fault, code, kind, words):
    verdict = verdict_of("run", *script(LOOP.format(fault)), code=code)
    assert (verdict["cause"]["kind"], verdict["cause"]["step"], verdict["passed"]) == (kind, 12, False)
    assert words in verdict["headline"]
    assert series_of(verdict)["loss"][:11] == pytest.approx([1 / step for step in range(1, 12)])


def test_a_nan_that_is_printed_and_never_trained_on_is_no_pass(script):
    verdict = verdict_of("run", *script(LOOP.format("print('step 12 loss: nan, skipped'); continue")), code=0)
    assert (verdict["status"], verdict["metrics"]["steps"]) == ("unchecked", 19)
    assert "step 12 loss: nan" in verdict["notices"][0]


def test_a_stall_warns_with_the_stack_and_ends_a_command_only_past_a_limit(script):
    source = "import gputui, pacing, time\nfor _ in range(4):\n    gputui.step(1.0)\n{}\ngputui.step(1.0)"
    until_asked = source.format("pacing.wait_until(lambda: pacing.recorded('stack'))")
    warned = verdict_of("run", "--set", "checks.warn_stall_s=2", *script(until_asked), code=0)
    assert "step 5 had not ended" in warned["notices"][0]
    assert "train.py" in warned["stalls"][0]["stacks"]["0"]
    ended = verdict_of(
        "run", "--set", "checks.max_stall_s=2", *script(source.format("time.sleep(600)")), code=3
    )
    assert (ended["cause"]["kind"], ended["cause"]["step"]) == ("stall", 5)
    assert "train.py, line 4" in ended["headline"]


def test_arguments_folder_sitecustomize_and_stdin_pass_through(script, importable, tmp_path):
    importable("sitecustomize", "MINE = 'kept'")
    command = script(
        "import os, sys, sitecustomize as s; print(sys.argv[1:], os.getcwd(), s.MINE, repr(sys.stdin.read()))"
    )
    done = gputui("run", *command, "--json", "a b", "{x}", "--token", "s3cret", input="typed")
    assert f"['--json', 'a b', '{{x}}', '--token', 's3cret'] {tmp_path} kept 'typed'" in done.stdout
    verdict = verdict_of("show", "last")
    assert (verdict["status"], verdict["name"], statuses(verdict)["finite"]) == (
        "unchecked",
        "train.py",
        "skip",
    )
    assert "s3cret" not in json.dumps(verdict) + store.find("last").meta_path.read_text()


@pytest.mark.forks("gputui")
def test_a_shell_script_can_start_a_python_that_lacks_gputui(script, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    # It sees torch, but not the path files through which gputui is installed.
    (next((tmp_path / "other").glob("lib/*/site-packages")) / "torch.pth").write_text(
        str(Path(find_spec("torch").origin).parents[1])
    )
    script("import importlib.util; importlib.util.find_spec('torch')" + LOOP.format("pass"))
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    shell = "other/bin/python -c '1/0'; other/bin/python train.py"
    verdict = json.loads(gputui("run", "--json", "--", "sh", "-c", shell, env=env).stdout)
    assert (verdict["status"], verdict["metrics"]["steps"]) == ("passed", 20)


def test_torchrun_gives_a_series_for_each_rank_and_the_failing_ranks_own_error(script):
    script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        for step in range(1, 20):
            if step == 9 and dist.get_rank() == 1:
                raise KeyError("mine")
            (model(torch.ones(2)).sum() * 0 + step + dist.get_rank() / 2).backward()
    """)
    verdict = verdict_of("run", *torchrun(2), "train.py", code=1)
    assert "rank 1 at step 9: KeyError: 'mine' (train.py, line 7)" in verdict["headline"]
    assert list(wait_for_steps(1).ranks[1].series["loss"].y) == [step + 0.5 for step in range(1, 9)]


@pytest.mark.forks("gputui")
def test_an_error_in_the_probe_turns_it_off_once_and_training_goes_on(script):
    fault = "sys.modules['gputui.probe.boot'].recording.tracker.clock = None"
    done = gputui("run", "--json", *script(LOOP.format(fault) + HOOKS_LEFT))
    verdict = json.loads(done.stdout)
    assert "hooks left: []" in done.stderr
    assert (verdict["status"], len(verdict["notices"])) == ("unchecked", 1)


@pytest.mark.parametrize(
    "attribute",
    [
        "torch._C._WeakTensorRef",
        "torch._C._dynamo.eval_frame.set_eval_frame",
        "torch.utils.data.dataloader._BaseDataLoaderIter.__next__",
    ],
)
@pytest.mark.forks("gputui")
def test_on_a_torch_that_lacks_a_private_attribute_the_probe_is_wholly_off(script, importable, attribute):
    importable("sitecustomize", WITHOUT.format(attribute))
    done = gputui("run", "--json", *script(LOOP.format("print('step 12 loss: 0.5')") + HOOKS_LEFT))
    verdict = json.loads(done.stdout)
    assert "the probe is off" in done.stderr
    assert "hooks left: []" in done.stderr
    assert (done.returncode, verdict["status"], verdict["metrics"]["final_loss"]) == (0, "unchecked", 0.5)
    assert attribute.rpartition(".")[2] in verdict["notices"][0]


@pytest.mark.parametrize(
    ("attribute", "features"),
    [
        ("torch._C._autograd._get_sequence_nr", ["Counting FLOPs and tokens"]),
        ("torch.autograd.profiler.profile._prepare_trace", ["Counting FLOPs and tokens", "Profiling"]),
        ("torch.cuda._lazy_call", ["Measuring what holds the GPU's memory"]),
        ("torch.nn.parallel.DistributedDataParallel._pre_forward", ["Comparing the ranks"]),
    ],
)
@pytest.mark.forks("gputui")
def test_a_private_attribute_that_an_observer_lacks_costs_only_that(script, importable, attribute, features):
    importable("sitecustomize", WITHOUT.format(attribute))
    verdict = verdict_of("run", *script(LOOP.format("pass")), code=0)
    assert (verdict["status"], verdict["metrics"]["steps"]) == ("passed", 20)
    assert [notice.partition(" stopped")[0] for notice in verdict["notices"]] == features


@pytest.mark.forks("gputui")
def test_without_hooks_a_script_can_still_end_its_own_steps(script, importable):
    importable("sitecustomize", WITHOUT.format("torch._C._WeakTensorRef"))
    verdict = verdict_of("run", *script("import torch, gputui\nfor step in range(3): gputui.step(step)"))
    assert (series_of(verdict)["loss"], len(verdict["notices"])) == ([0, 1, 2], 1)


@pytest.mark.forks("gputui")
def test_a_working_probe_has_its_hooks_in_place(script):
    assert "'_engine_run_backward'" in gputui("run", *script(LOOP.format("pass") + HOOKS_LEFT)).stdout


def test_a_scripts_names_are_charted_and_never_taken_for_gputuis(script):
    names = [str(series) for series in StepSeries if series is not StepSeries.VAL_LOSS]
    logging = f"gputui.log(best_loss=float('inf'), **dict.fromkeys({names}, step))"
    loop = "import gputui, pacing, time\npacing.script_the_clock()\nfor step in range(1, 6):\n"
    loop += "    time.sleep(0.01)\n    gputui.step(1 / step)\n    "
    plain, verdict = (verdict_of("run", *script(loop + last), code=0) for last in ("pass", logging))
    assert verdict["status"] == "passed"
    of_the_machine = {"duration_s": 0, "peak_ram_gb": 0, "logged": {}}
    assert verdict["metrics"] | of_the_machine == plain["metrics"] | of_the_machine
    series = series_of(verdict)
    assert series["tflops"] == series["grad_norm"] == series["logged_loss"] == [1, 2, 3, 4, 5]
    run = Run(store.find("last"))
    charted = {make(run, run.verdict().metrics, View()).name for page in pages(run) for make in page}
    assert [name for name in names if not {name, f"logged_{name}"} & charted] == []


def test_a_forked_child_never_frees_the_clock_whose_cuda_events_would_abort_it(script):
    command = script("""
        import gputui, os, sys
        gputui.step(1.0)
        def freed(self, pid=os.getpid, parent=os.getpid(), write=os.write):
            pid() == parent or write(1, b'freed')
        clock = type(sys.modules["gputui.probe.boot"].recording.tracker.clock)
        clock.__del__ = freed
        if os.fork():
            os.wait()
    """)
    done = gputui("run", *command)
    assert (done.returncode, "freed" in done.stdout) == (0, False)


@pytest.mark.forks()
def test_a_command_trains_on_when_its_recorder_is_killed(script, tmp_path):
    command = script("""
        import gputui, os, signal, time
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        parent = os.getppid()
        while os.getppid() == parent:
            gputui.step(1.0)
        for _ in range(50):
            gputui.step(1.0)
            time.sleep(0.01)
        print("still printing")
        open("finished", "w").close()
    """)
    gputui("run", "--detach", *command)
    recorder = recorder_of(wait_for_steps().folder)
    recorder.kill()
    wait_for(lambda: is_gone(recorder) and (tmp_path / "finished").exists())
    assert verdict_of("show", "last")["status"] == "interrupted"


async def test_log_adds_a_chart_and_step_marks_steps(script):
    command = script("""
        import gputui
        for step in range(1, 6):
            gputui.step(1 / step)
            gputui.log(accuracy=step / 10, note="text")
    """)
    verdict = verdict_of("run", *command, code=0)
    assert series_of(verdict)["accuracy"] == [0.1, 0.2, 0.3, 0.4, 0.5]
    assert verdict["metrics"]["steps"] == 5
    assert "'note'" in verdict["notices"][0]
    async with GpuTui(store.find("last")).run_test(size=(120, 40)) as pilot:
        await pilot.press("v", "n")
        await sees(pilot, "accuracy  0.500")


def test_outside_gputui_log_and_step_do_nothing_and_import_nothing():
    code = f"import os, sys; sys.path.insert(0, {str(ROOT)!r}); before = set(sys.modules); import gputui; "
    code += "gputui.log(a=1); gputui.step(2); print(set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-S", "-c", code], text=True) == "{'gputui'}\n"


def test_a_preset_saves_a_command_whose_printed_losses_are_checked():
    Path("saved.yaml").write_text(
        "command: [sh, -c, 'for i in 1 2 3; do echo \"step $i loss: {base}.$i\"; done']\n"
        "params: {base: 5}\nchecks: {max_final_loss: 3}"
    )
    assert statuses(verdict_of("--preset", "saved.yaml", code=1)) == {
        "exit": "pass",
        "finite": "pass",
        "learning": "pass",
        "loss": "fail",
    }
    verdict = verdict_of("--preset", "saved.yaml", "--set", "base=2", code=0)
    assert series_of(verdict)["loss"] == [2.1, 2.2, 2.3]
    assert "read from its output" in verdict["headline"]


@pytest.mark.forks()
def test_a_command_that_ends_before_the_recorder_looks_keeps_its_exit_code(importable):
    importable(
        "sitecustomize",
        """
import os, subprocess
start = subprocess.Popen.__init__
def start_and_let_it_end(self, words, **options):
    start(self, words, **options)
    if words == ["sh", "-c", "exit 7"]:
        open("waited", "w").close()
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
subprocess.Popen.__init__ = start_and_let_it_end
""",
    )
    done = gputui("run", "--", "sh", "-c", "exit 7")
    assert (done.returncode, Path("waited").exists()) == (7, True)


def test_a_command_that_does_not_exist_makes_no_run():
    done = gputui("run", "--", "no-such-program")
    assert (done.returncode, store.scan()[0]) == (2, [])


def test_a_growing_file_is_followed_and_left_as_it_was(tmp_path):
    log = tmp_path / "slurm-1.out"
    log.write_text("loading\n")
    viewer = subprocess.Popen([*GPUTUI, "open", log, "--follow", "--json"], stdout=subprocess.PIPE)
    for steps in (range(1, 4), range(4, 8)):
        with log.open("a") as file:
            file.writelines(f"step {step} loss {1 / step}\n" for step in steps)
        wait_for_steps(steps[-1])
    before = log.read_text()
    viewer.terminate()
    assert json.loads(viewer.communicate()[0])["metrics"]["final_loss"] == 1 / 7
    assert log.read_text() == before
