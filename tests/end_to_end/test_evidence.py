"""A PASS rests on evidence: what the probe cannot see makes a run unchecked, and it sees all it can."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from support.commands import SCRIPTS, gputui, verdict_of
from support.versions import not_on_torch_2_6

pytestmark = pytest.mark.forks("gputui", "torch")

START = """
import itertools, multiprocessing, os, signal, sys, threading
import gputui, pacing, torch
weight = torch.ones(2, requires_grad=True)
NAN = float("nan")
def passes(count, last=1.0):
    for step in range(count):
        (weight.sum() + (last if step == count - 1 else 1.0)).backward()
"""
WITH_AN_OPTIMIZER = """
optimizer = torch.optim.SGD([weight], 0.01)
def steps(count):
    for _ in range(count):
        optimizer.zero_grad(); weight.square().sum().backward(); optimizer.step()
steps(40)
"""


def write(source):
    shutil.copy(SCRIPTS / "pacing.py", ".")
    Path("train.py").write_text(START + textwrap.dedent(source))
    return ["--", sys.executable, "train.py"]


def shell(line):
    return ["--", "bash", "-c", line.replace("python", sys.executable)]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("passes(5)\nfor value in (1, NAN, 1): gputui.log(val_loss=value)", "val_loss became NaN at step 5"),
        (
            "gputui.log(val_loss=NAN); gputui.log(val_loss=1); print('step 1 loss: 0.5')",
            "val_loss became NaN",
        ),
        ("gputui.step(1.0); passes(1, NAN); gputui.step(1.0)", "A backpropagated loss became NaN at step 2"),
        (
            "with multiprocessing.Pool(1) as pool: pool.starmap(passes, [(9, 1.0), (9, NAN)])",
            "NaN at step 18",
        ),
        (
            "passes(3); child = multiprocessing.Process(target=passes, args=(4, NAN))\n"
            "child.start(); child.join()",
            "at step 4 of a process that trained beside the recorded one",
        ),
        (
            WITH_AN_OPTIMIZER + "values = iter([1, NAN])\n"
            "def closure(): (weight.sum() + next(values)).backward()\n"
            "optimizer.step(lambda: (closure(), weight.detach().add_(1), closure()))",
            "NaN at step 41",
        ),
    ],
    ids=["overwritten", "before_any_step", "beside_a_given_loss", "pool", "side_by_side", "line_search"],
)
def test_a_nan_is_found(source, words):
    verdict = verdict_of("run", *write(source), code=1)
    assert (verdict["status"], words in verdict["headline"]) == ("failed", True), verdict["headline"]


def test_a_nan_just_before_a_kill_is_not_lost():
    write("passes(40, NAN); os.kill(os.getpid(), signal.SIGKILL)")
    assert "NaN at step 40" in verdict_of("run", *shell("python train.py; true"), code=1)["headline"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "passes(3); slope = torch.func.grad(lambda values: values.sum())\n"
            "torch.compile(slope, backend='aot_eager')(torch.ones(2))",
            "could not be read",
        ),
        (WITH_AN_OPTIMIZER + "passes(1); weight.grad.fill_(NAN); optimizer.step()", "NaN in its weights"),
        (WITH_AN_OPTIMIZER + "for _ in range(3): optimizer.step()", "not seen, at least 3 times"),
        (
            WITH_AN_OPTIMIZER + "for _ in range(20):\n    passes(1); weight.data -= 0.01",
            "updated in steps whose loss was not seen",
        ),
        not_on_torch_2_6(
            WITH_AN_OPTIMIZER + "edge = torch.autograd.graph.get_gradient_edge(weight.sum())\n"
            "torch.autograd.backward(edge, torch.tensor(1.0)); optimizer.step()",
            "could not be read in 1 of its backward passes",
            reason="a backward pass cannot start from an edge",
        ),
        (
            "def work():\n    passes(9); pacing.wait_until_recorded(9); os.kill(os.getpid(), 9)\n"
            "child = multiprocessing.Process(target=work); child.start(); child.join()",
            "ended before it had sent all its losses",
        ),
    ],
    ids=["compiled_pass", "nan_weights", "no_pass", "no_update", "no_value", "killed"],
)
def test_an_account_that_does_not_balance_is_unchecked_and_says_why(source, words):
    verdict = verdict_of("run", "--set=checks.learning=off", *write(source), code=0)
    assert (verdict["status"], words in verdict["headline"]) == ("unchecked", True), verdict["headline"]


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        ("with multiprocessing.Pool(1) as pool: pool.map(passes, [9, 9])", 18),
        (WITH_AN_OPTIMIZER + "passes(20)", 40),
        ("print('Resuming from epoch 0, best val loss: inf'); passes(3)", 3),
        (WITH_AN_OPTIMIZER + "optimizer.zero_grad(); optimizer.step()", 40),
        ("passes(3)\nthread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join()", 3),
        (
            "passes(3); ours, theirs = multiprocessing.Pipe()\n"
            "if not os.fork():\n"
            "    ours.close(); multiprocessing.Process(target=theirs.recv).start(); os.wait(); os._exit(0)",
            3,
        ),
    ],
    ids=[
        "pool",
        "gradients_after_training",
        "best_so_far",
        "empty_update",
        "other_threads_error",
        "helper_left_waiting",
    ],
)
def test_their_healthy_twins_pass(source, steps):
    verdict = verdict_of("run", *write(source), code=0)
    assert (verdict["status"], verdict["metrics"]["steps"], verdict["notices"]) == ("passed", steps, [])


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("work()", "python train.py | tee log"),
        ("thread = threading.Thread(target=work); thread.start()", "python train.py"),
        ("multiprocessing.Process(target=work).start()", "python train.py"),
        ("multiprocessing.Process(target=lambda: {}['mine']).start()", "python train.py"),
        ("print('step 8 loss: 0.5'); {}['mine']", "python train.py || true"),
        (
            "import traceback\ntry: work()\nexcept KeyError: traceback.print_exc(); exit(1)",
            "python train.py; :",
        ),
    ],
    ids=["pipe", "thread", "child", "child_before_training", "printed_steps", "as_hydra_does"],
)
def test_an_uncaught_exception_is_a_crash_although_the_exit_code_is_0(source, line):
    write("def work(): passes(8); {}['mine']\n" + source)
    verdict = verdict_of("run", *shell(line), code=3)
    assert (verdict["status"], verdict["command_exit_code"]) == ("crashed", 0)
    assert "KeyError: 'mine' (train.py, line" in verdict["headline"]


@pytest.mark.parametrize(
    ("ending", "code"), [("raise SystemExit(7)", 7), ("os._exit(2)", 2), ("exit('no')", 1)]
)
def test_a_training_process_that_exits_with_an_error_is_a_crash_behind_a_pipe(ending, code):
    write(f"passes(8); {ending}")
    verdict = verdict_of("run", *shell("python train.py | cat"), code=3)
    assert f"The training process exited with code {code} at step 9" in verdict["headline"]


def test_the_exit_codes_of_helpers_and_of_caught_exits_do_not_count():
    write("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        with multiprocessing.Pool(1) as pool: pool.map(passes, [3])
        passes(3)
        if not os.fork(): sys.exit(4)
        os.wait()
        try: sys.exit(2)
        except SystemExit: raise SystemExit(0)
    """)
    verdict = verdict_of("run", *shell("python -c 'import torch; exit(1)'; python train.py"), code=0)
    assert (verdict["status"], verdict["notices"]) == ("passed", [])


@pytest.mark.parametrize(
    ("ending", "words"), [("{}['mine']", "KeyError: 'mine'"), ("exit(9)", "exit code 9")]
)
def test_a_crash_that_a_retry_recovers_from_is_a_notice(ending, words):
    write(f"passes(8)\nif not os.path.exists('tried'): open('tried', 'w'); {ending}")
    verdict = verdict_of("run", *shell("until python train.py; do :; done"), code=0)
    assert (verdict["status"], verdict["metrics"]["steps"]) == ("passed", 16)
    assert f"The job went on after a process had crashed: {words}" in verdict["notices"][0]


@pytest.mark.parametrize("before_the_crash", ["passes(8)", "pass"])
def test_another_job_that_trains_after_a_crash_is_no_recovery(before_the_crash):
    write(f"if sys.argv[1] == '1': {before_the_crash}; {{}}['mine']\npasses(8)")
    verdict = verdict_of("run", *shell("for seed in 1 2; do python train.py $seed; done"), code=0)
    assert (verdict["status"], "KeyError: 'mine'" in verdict["notices"][0]) == ("unchecked", True)


def test_a_repeat_that_did_not_pass_is_not_hidden_by_a_later_one():
    source = "import gputui, os\ngputui.step(1.0)\n"
    source += "if not os.path.exists('tried'): open('tried', 'w'); print('step 1 val_loss: nan')"
    verdict = verdict_of("run", "--repeat", 3, "--", sys.executable, "-c", source, code=0)
    first = verdict_of("runs")[-1]
    assert (verdict["status"], f"run {first['id']}, did not pass" in verdict["headline"]) == (
        "unchecked",
        True,
    )


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("PYTHONPATH=. python train.py", "PYTHONPATH=.:$PYTHONPATH"),
        ("python -E train.py", "under -I, -E and -S"),
    ],
)
@pytest.mark.forks("gputui")
def test_torch_without_the_probe_is_said(line, advice):
    Path("train.py").write_text(
        "import pacing, torch\nprint('step 1 loss: 0.5')\n"
        "pacing.wait_until(lambda: pacing.recorded('notice'))"
    )
    shutil.copy(SCRIPTS / "pacing.py", ".")
    verdict = verdict_of("run", *shell(line), code=0)
    assert (verdict["status"], advice in verdict["notices"][0]) == ("unchecked", True)


def test_an_exception_from_the_scripts_signal_handler_is_not_swallowed_by_the_probe():
    command = write("""
        class Signalling:
            def __float__(self):
                signal.raise_signal(signal.SIGUSR1)
        def preempt(*_):
            raise RuntimeError("preempted")
        signal.signal(signal.SIGUSR1, preempt)
        for call in (gputui.step, lambda value: gputui.log(reward=value)):
            try:
                call(Signalling())
            except RuntimeError as error:
                print("caught", error)
    """)
    assert gputui("run", *command).stdout.count("caught preempted") == 2


def test_batches_that_go_on_after_their_loader_has_ended_give_no_throughput():
    source = """
        few, many = (torch.utils.data.DataLoader(torch.zeros(count), 4) for count in (20, 120))
        for _ in zip(itertools.cycle(few), many):
            passes(1)
    """
    metrics = verdict_of("run", *write(source), code=0)["metrics"]
    assert (metrics["steps"], metrics["throughput"]) == (30, None)


@pytest.mark.parametrize(("sizes", "samples"), [((4, 4), 4), ((4, 2), None)])
def test_a_scripts_own_sampler_gives_a_throughput_only_if_its_batch_size_is_true(sizes, samples):
    source = f"""
        class Buckets:
            batch_size = 4
            def __len__(self): return 20
            def __getitem__(self, index): return [0] * ({sizes} * 10)[index]
        for _ in torch.utils.data.DataLoader(torch.zeros(1), batch_sampler=Buckets()):
            passes(1)
    """
    metrics = verdict_of("run", *write(source), code=0)["metrics"]
    counted = metrics["throughput"] and metrics["throughput"] * metrics["mean_step_ms"] / 1000
    assert counted == pytest.approx(samples)


@pytest.mark.forks("gputui")
def test_ram_that_forked_workers_share_counts_once():
    source = """
        held = torch.ones(10**8)
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=4))
        next(batches)
        for _ in range(6):
            pacing.wait_for_a_new("hostsample")
    """
    assert 0.4 < verdict_of("run", *write(source))["metrics"]["peak_ram_gb"] < 1.5
