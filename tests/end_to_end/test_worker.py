"""Real workers, healthy and not."""

import math
import shutil
from pathlib import Path

import pytest
import torch

from gputui.worker.training import cpu_reference
from gputui.workload import Training
from support.commands import SCRIPTED_NVML, gputui, series_of, sets, statuses, tiny, verdict_of

pytestmark = pytest.mark.forks("gputui", "torch")

no_gpu_here = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a torch with no GPU")


NAMES_OF_ITS_OWN = """
import torch
from gputui.workload import Training

def build(params, device):
    model = torch.nn.PReLU(init=1)

    def loss(model, x):
        others = dict.fromkeys(["tflops", "grad_norm", "step_ms"], torch.tensor(1e6))
        return {"loss": model(x).square().sum(), "best_loss": torch.tensor(torch.inf), **others}

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch, readings = lambda: -torch.ones(1), lambda: {"data_ms": 1e6}
    return Training(model=model, batch=batch, loss=loss, optimizer=optimizer, readings=readings)
"""


@pytest.mark.forks()
def test_tiny_gpt_passes_as_shipped_and_says_that_no_gpu_was_tested():
    verdict = verdict_of("--preset", "tiny-gpt", "--device", "cpu", code=0)
    assert (verdict["status"], verdict["passed"], verdict["cause"]) == ("passed", True, None)
    assert "no GPU tested" in verdict["headline"]
    assert statuses(verdict) == dict.fromkeys(("completed", "finite", "loss"), "pass") | dict.fromkeys(
        ("stable", "throttling", "matches_cpu"), "skip"
    )
    assert verdict["metrics"]["peak_mem_gb"] is None
    assert verdict["config"]["params"]["dtype"] == "fp32"

    series = series_of(verdict)
    assert series["step"] == list(range(1, 251))
    assert series["loss"][0] == pytest.approx(math.log(256), rel=0.05)
    assert sum(series["step_ms"][1:]) == pytest.approx(
        1000 * (series["time"][-1] - series["time"][0]), rel=0.02
    )
    phases = sum(sum(series[f"{phase}_ms"]) for phase in ("data", "forward", "backward", "optimizer"))
    assert phases == pytest.approx(sum(series["step_ms"]), rel=0.05)
    assert verdict["metrics"]["throughput"] == pytest.approx(16 * 64 * 247_000 / sum(series["step_ms"][3:]))


def test_a_run_that_does_not_learn_fails():
    verdict = verdict_of(*tiny(lr=0), code=1)
    assert (verdict["status"], statuses(verdict)["loss"]) == ("failed", "fail")
    assert verdict["metrics"]["weights_changed_pct"] == 0


@pytest.mark.parametrize(
    ("code", "exit_code", "kind", "step", "words"),
    [
        ("weights[0].data.fill_(float('nan'))", 1, "nan", 21, "The loss became NaN at step 21"),
        ("raise ValueError('planted [/b]')", 3, "exception", 20, "at step 20: ValueError: planted [/b]"),
        ("torch.empty(2**50)", 3, "oom", 20, "Out of memory at step 20: it asked for 4,503,599.63 GB"),
        ("wait_until_recorded(19); os.kill(os.getpid(), signal.SIGKILL)", 3, "signal", 20, "OOM killer"),
        (
            "wait_until_recorded(19); os.kill(os.getpid(), signal.SIGSEGV)",
            3,
            "signal",
            20,
            "SIGSEGV ended it",
        ),
        ("os.kill(os.getpid(), signal.SIGTERM)", 3, "signal", 20, "SIGTERM ended it"),
    ],
)
def test_a_death_leads_the_verdict_and_keeps_the_steps(plant, code, exit_code, kind, step, words):
    plant(code, step=20)
    verdict = verdict_of(*tiny(), code=exit_code)
    assert (verdict["cause"]["kind"], verdict["cause"]["step"], verdict["passed"]) == (kind, step, False)
    assert words in verdict["headline"]
    assert len(series_of(verdict)["loss"]) == (21 if kind == "nan" else 19)
    if kind == "nan":
        assert (verdict["metrics"]["final_loss"], verdict["metrics"]["all_grads_finite"]) == ("nan", False)


def test_a_workloads_own_names_are_never_taken_for_gputuis():
    Path("named.py").write_text(NAMES_OF_ITS_OWN)
    Path("named.yaml").write_text("workload: named.py:build\nsteps: 20")
    verdict = verdict_of("--preset", "named.yaml", "--device", "cpu", code=0)
    assert (verdict["status"], verdict["metrics"]["sustained_tflops"]) == ("passed", None)
    series = series_of(verdict)
    assert series["tflops"] == series["logged_grad_norm"] == series["logged_step_ms"] == [1e6] * 20
    assert series["grad_norm"][0] == 2
    assert max(series["step_ms"] + series["data_ms"]) < 1e6


def test_a_worker_that_leaves_early_with_code_0_fails(plant):
    plant("wait_until_recorded(99); os._exit(0)", step=100)
    assert statuses(verdict_of(*tiny(), code=1))["completed"] == "fail"


@no_gpu_here
def test_a_gpu_that_torch_cannot_use_is_no_reason_to_take_the_cpu(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTED_NVML))
    verdict = verdict_of("--preset", "tiny-gpt", code=3)
    assert (verdict["cause"]["kind"], verdict["metrics"]["steps"]) == ("no_gpu", 0)
    assert "This machine has an NVIDIA GPU" in verdict["headline"]
    doctor = gputui("doctor")
    assert doctor.returncode == 1
    assert "--device cpu" in " ".join(doctor.stdout.split())


@no_gpu_here
@pytest.mark.parametrize("arguments", [["--device", "cuda"], ["--device", "cpu", *sets(engine="graph")]])
def test_asking_for_cuda_without_it_is_an_error(arguments):
    assert verdict_of("--preset", "tiny-gpt", *arguments, code=3)["cause"]["kind"] == "no_gpu"


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_the_compile_engine_trains_as_the_eager_one_does():
    compiled, eager = (verdict_of(*tiny(engine=engine), code=0) for engine in ("compile", "eager"))
    assert compiled["environment"]["engine"] == "compile"
    assert series_of(compiled)["loss"][:10] == pytest.approx(series_of(eager)["loss"][:10], rel=1e-3)


@pytest.mark.forks()
def test_files_in_the_working_folder_do_not_shadow_modules(tmp_path):
    for name in ("torch", "psutil"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    assert verdict_of(*tiny(), code=0)["passed"]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_the_cpu_reference_is_in_fp32_and_of_the_weights_as_they_were():
    model, batch = torch.nn.Linear(64, 1).bfloat16(), torch.randn(8, 64).bfloat16()
    expected = (batch.float() @ model.weight.float().T + model.bias.float()).square().mean().item()
    model.register_buffer("edges", torch.eye(3).to_sparse_csr())
    training = Training(
        model=model, batch=list, loss=lambda model, x: model(x).square().mean(), optimizer=None
    )
    reference = cpu_reference(training, (batch,))
    model.weight.data.zero_()
    assert (reference(), model.weight.dtype) == ({"loss": pytest.approx(expected, rel=1e-6)}, torch.bfloat16)
