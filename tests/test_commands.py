"""`gputui run`: what passes through, and what is said when a command dies."""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
from screens import sees
from support import (
    GPUTUI,
    ROOT,
    gputui,
    is_gone,
    recorder_of,
    series_of,
    statuses,
    verdict_of,
    wait_for,
    wait_for_steps,
)

from gputui.config.secrets import masked
from gputui.runs import store
from gputui.tui.app import GpuTui

# No optimizer, whose import would double each test's time.
LOOP = """
import os, signal, sys, time
import torch
weight = torch.ones(1, requires_grad=True)
for step in range(1, 21):
    loss = (weight / step).sum()
    if step == 12:
        {}
    loss.backward()
"""


@pytest.fixture
def script(tmp_path):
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
            "time.sleep(0.5); os.kill(os.getpid(), 9)",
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
    source = (
        "import gputui, time\nfor step in range(6):\n    gputui.step(1.0)\n    time.sleep(4 * (step == 3))"
    )
    warned = verdict_of("run", "--set", "checks.warn_stall_s=1", *script(source), code=0)
    assert "step 5 had not ended" in warned["notices"][0]
    assert "train.py" in warned["stalls"][0]["stacks"]["0"]
    ended = verdict_of("run", "--set", "checks.max_stall_s=1", *script(source), code=3)
    assert (ended["cause"]["kind"], ended["cause"]["step"]) == ("stall", 5)
    assert "train.py, line 4" in ended["headline"]


def test_arguments_folder_and_the_users_sitecustomize_pass_through_and_stdin_is_empty(
    script, importable, tmp_path
):
    importable("sitecustomize", "MINE = 'kept'")
    command = script(
        "import os, sys, sitecustomize as s; print(sys.argv[1:], os.getcwd(), s.MINE, repr(sys.stdin.read()))"
    )
    done = gputui("run", *command, "--json", "a b", "{x}", "--token", "s3cret", input="typed")
    assert f"['--json', 'a b', '{{x}}', '--token', 's3cret'] {tmp_path} kept ''" in done.stdout
    verdict = verdict_of("show", "last")
    assert (verdict["status"], verdict["name"], statuses(verdict)["finite"]) == (
        "unchecked",
        "train.py",
        "skip",
    )
    assert "s3cret" not in json.dumps(verdict) + store.find("last").meta_path.read_text()


def test_a_shell_script_can_start_a_python_that_lacks_gputui(script, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    # It sees torch, but not the path files through which gputui is installed.
    (next((tmp_path / "other").glob("lib/*/site-packages")) / "torch.pth").write_text(
        sysconfig.get_path("purelib")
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
    options = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    verdict = verdict_of(
        "run", "--", sys.executable, "-m", "torch.distributed.run", *options, "train.py", code=1
    )
    assert "rank 1 at step 9: KeyError: 'mine' (train.py, line 7)" in verdict["headline"]
    assert list(wait_for_steps(1).ranks[1].series["loss"].y) == [step + 0.5 for step in range(1, 9)]


def test_an_error_in_the_probe_turns_it_off_once_and_training_goes_on(script):
    fault = "sys.modules['gputui.probe.watcher'].watcher.rounds.clock = None"
    done = gputui("run", "--json", *script(LOOP.format(fault) + "print('reached the end')"))
    verdict = json.loads(done.stdout)
    assert "reached the end" in done.stderr
    assert (verdict["status"], len(verdict["notices"])) == ("unchecked", 1)


def test_a_forked_child_never_frees_the_clock_whose_cuda_events_would_abort_it(script):
    command = script("""
        import gputui, os, sys
        gputui.step(1.0)
        def freed(self, pid=os.getpid, parent=os.getpid(), write=os.write):
            pid() == parent or write(1, b'freed')
        clock = type(sys.modules["gputui.probe.watcher"].watcher.rounds.clock)
        clock.__del__ = freed
        if os.fork():
            os.wait()
    """)
    done = gputui("run", *command)
    assert (done.returncode, "freed" in done.stdout) == (0, False)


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
        await pilot.press("v")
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
        "loss": "fail",
    }
    verdict = verdict_of("--preset", "saved.yaml", "--set", "base=2", code=0)
    assert series_of(verdict)["loss"] == [2.1, 2.2, 2.3]
    assert "read from its output" in verdict["headline"]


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


@pytest.mark.parametrize(
    ("command", "stored"),
    [
        ("t.py --hf-token abc --lr 1", "t.py --hf-token *** --lr 1"),
        ("env WANDB_API_KEY=abc t.py --password=x", "env WANDB_API_KEY=*** t.py --password=***"),
        (f"t.py hf_{'a' * 30} https://me:pw@host/x", "t.py *** https://me:***@host/x"),
        (
            "t.py --max-tokens 5 --pad_token x --tokenizer gpt2",
            "t.py --max-tokens 5 --pad_token x --tokenizer gpt2",
        ),
    ],
)
def test_secrets_are_masked_as_words_and_inside_a_shell_line(command, stored):
    assert masked(command.split()) == stored.split()
    assert masked(["sh", "-c", command])[2] == stored
