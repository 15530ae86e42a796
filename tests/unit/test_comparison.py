"""Comparisons and the gate, on recorded runs."""

import shlex

import msgspec
import pytest
from scipy import stats as reference

from gputui.analysis.compare import statistics
from gputui.analysis.compare.comparison import Group, compare
from gputui.analysis.compare.goals import Goal
from gputui.analysis.compare.same_work import why_other_work
from gputui.analysis.judge import judge
from gputui.config.presets import load, of_command
from gputui.config.resolve import resolve
from gputui.config.run_config import Baseline, SpeedSample
from gputui.errors import UsageError
from gputui.report.export.markdown import comparison_text
from gputui.report.panels.panel import View
from gputui.report.text.terminal import as_text
from gputui.report.views.comparison import as_lines
from gputui.runs.groups import baseline_of, grouped, typical_runs
from gputui.runs.run import Run
from support.recordings import both, check_statuses, command, recording, replacing, rewriting, steps, written


def test_the_interval_is_welchs_on_the_logarithms():
    import numpy as np

    one, other = [10, 11, 10.4], [12, 15, 13, 14.5]
    test = reference.ttest_ind(np.log(other), np.log(one), equal_var=False)
    assert statistics.ratio(one, other).interval == pytest.approx(np.exp(test.confidence_interval()))
    assert statistics.ratio([100, 100.01], [100.5, 100.51]).outcome == "unclear"


def compared(*folders):
    groups = grouped(list(folders))
    return compare(groups, runs=typical_runs(groups))


def test_a_larger_batch_with_a_longer_step_is_ahead_and_one_run_has_no_error_bar():
    larger = both(rewriting("step_ms", lambda step, ms: ms * 2), replacing("facts", items_per_step=128 * 4.6))
    comparison = compared(recording(), recording(edit=both(larger, replacing("device", torch="9.0"))))
    row = comparison.groups[1]
    assert (row.speedup, row.interval, row.outcome) == (pytest.approx(2.3), None, "unclear")
    assert list(comparison.differences) == ["torch"]
    assert len(comparison.notes) == 1
    assert "no error bar" in comparison.notes[0]


@pytest.mark.parametrize(
    ("repeats", "sentence"),
    [
        ([1, 1], "Speed is by throughput."),
        ([3, 3], "Speed is by throughput, with its 95% interval."),
        ([1, 1, 3], "Speed is by throughput, with its 95% interval where there are repeats."),
    ],
)
def test_an_interval_is_named_only_where_one_is_shown(repeats, sentence):
    verdicts = [Run(recording(f"hrm-baseline-{number}")).verdict() for number in (1, 2, 3)]
    comparison = compare([Group(f"g{index}", verdicts[:count]) for index, count in enumerate(repeats)])
    assert sentence in as_text(as_lines(comparison, 200, View()))
    assert sentence in comparison_text(comparison)


@pytest.mark.parametrize(("other", "is_warned"), [("qwen-smoke-warm", True), ("qwen-smoke", False)])
def test_a_ranking_by_ram_says_if_only_some_runs_were_warm(other, is_warned):
    groups = [Group("one", [judge(Run(recording()))]), Group("other", [judge(Run(recording(other)))])]
    assert ("warm worker" in str(compare(groups, by=Goal("peak_ram_gb")).notes)) == is_warned
    assert "warm worker" not in str(compare(groups).notes)


def test_repeats_are_not_offered_for_speeds_that_cannot_be_compared():
    assert compared(recording(), recording()).lacks_an_error_bar
    assert not compared(recording(), recording("tiny-gpt")).lacks_an_error_bar


def test_samples_that_were_counted_from_the_inputs_do_not_fool_the_gate():
    baseline = Baseline("b", [SpeedSample(10, throughput=800, throughput_unit="samples/s")], {})
    facts = {"type": "facts", "samples_from_inputs": True}
    config = msgspec.structs.replace(command(), baseline=baseline)
    verdict = judge(written(config, facts, steps(loss=[1], step_ms=[20], samples=[16])))
    assert (verdict.metrics.throughput, check_statuses(verdict)["slowdown"]) == (800, "fail")


def test_an_older_baseline_that_counted_frozen_weights_is_still_the_same_model():
    config = msgspec.structs.replace(
        command(), baseline=Baseline("b", [SpeedSample(10)], {}, parameters=1000)
    )
    facts = {"type": "facts", "parameters": 100, "total_parameters": 1000}
    assert check_statuses(judge(written(config, facts, steps(loss=[1], step_ms=[10]))))["slowdown"] == "pass"


def test_it_says_where_losses_part_and_what_is_not_comparable():
    parted = recording(edit=rewriting("loss", lambda step, loss: loss + 2 if step >= 20 else loss))
    notes = " ".join(compared(recording(), parted, recording("tiny-gpt")).notes)
    assert "parts from the baseline's at step 20." in notes
    assert "tiny-gpt is not comparable" in notes


@pytest.mark.parametrize(
    ("earlier", "baseline_gb", "failed"),
    [([], 4.6, {"slowdown"}), ([1.0, 1.6], 4.6, set()), ([1.29, 1.31], 4.0, {"slowdown", "memory_growth"})],
)
def test_with_repeats_the_gate_fails_only_past_the_interval(earlier, baseline_gb, failed):
    base_ms = judge(Run(recording())).metrics.median_step_ms / 1.3

    def gate(config):
        samples = [{"median_step_ms": base_ms, "peak_mem_gb": baseline_gb}]
        settings = {"workload": config["workload"], "model": config["params"]["model"]}
        config["baseline"] = {"id": "b", "samples": samples, "settings": settings}
        config["earlier"] = [{"median_step_ms": base_ms * factor} for factor in earlier]
        config["checks"].update(max_slowdown_pct=10, max_mem_growth_pct=10)

    checks = check_statuses(judge(Run(recording(config=gate))))
    assert {name for name, status in checks.items() if status == "fail"} == failed


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("python train.py --lr 1", "python3.12 -u ./train.py --lr 2 --amp"),
        ("python train.py", "torchrun --nproc-per-node 8 train.py -c big.yaml"),
        ("python train.py", "python -m torch.distributed.run --standalone train.py"),
        ("python train.py", "env A=1 uv run accelerate launch --config_file a.yaml train.py"),
        ("python train.py", "bash -lc 'source env; cd src && python train.py --fast | tee log'"),
        ("python pkg/train.py", "python -m pkg.train --out x"),
        ("python -m pkg.train -m 3", "torchrun --nproc-per-node 2 -m pkg.train -m 5"),
        ("python /ci/17/src/train.py", "python /ci/18/src/train.py"),
        ("python src/train.py", "python ../main/src/train.py"),
        ("python -c 'train(0.01)' a", "python -c 'train(0.05)' b"),
        ("./solver --size 3", "srun -n 4 ./solver 5"),
        ("make train", "make -j4 train FAST=1"),
        ("./solver --mode fast", "./solver --mode slow"),
        ("python train.py configs/r50.py", "python train.py --config=configs/r50_amp.py cfg=b.py"),
        ("python -um pkg.train", "uv run -m pkg.train"),
        ("python train.py", "bash -c 'source env.sh && python -m scalene train.py'"),
    ],
)
def test_one_program_is_the_same_work_whatever_its_launcher_and_flags(one, other):
    one, other = command(*shlex.split(one)), command(*shlex.split(other))
    assert (why_other_work(one, other), why_other_work(other, one)) == (None, None)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("python train_resnet.py", "python train_bert.py"),
        ("python vision/train.py", "python text/train.py"),
        ("make -j4 train_resnet50", "make -j4 train_gpt2"),
        ("uv run train-resnet", "uv run train-llama"),
        ("conda run -n ml ./a", "conda run -n ml ./b"),
        ("python -um pkg.a", "python -um pkg.b"),
        ("python ./a", "python ./b"),
        ("python -m scalene a.py", "python -m scalene b.py"),
        ("python -m vision.train", "python -m text.train"),
        ("torchrun --nproc-per-node 2 -m vision", "torchrun --nproc-per-node 2 -m text"),
        ("python -c 'train()'", "python -c 'evaluate()'"),
        ("sh -c 'python a.py'", "sh -c 'python b.py'"),
        ("sh -c './a'", "sh -c './b'"),
        ("make train", "make evaluate"),
        ("env A=1 ./a", "env A=1 ./b"),
        ("python train.py", "true"),
    ],
)
def test_two_programs_are_other_work(one, other):
    assert "another command" in why_other_work(command(*shlex.split(one)), command(*shlex.split(other)))


def test_the_variants_of_a_sweep_are_the_same_work_even_if_it_varies_the_script():
    preset = of_command(["python", "{script}", "--workers={n}", "--epochs", "10"], keys=["script", "n"])
    old, new = (
        resolve(preset, {"script": "old.py", "n": "1"}),
        resolve(preset, {"script": "new.py", "n": "2"}),
    )
    assert why_other_work(old, new) is None


def test_the_variants_of_two_sweeps_are_not():
    presets = [
        of_command(["sh", "-c", f"python {name} --lr {{lr}}"], keys=["lr"]) for name in ("a.py", "b.py")
    ]
    assert "another command" in why_other_work(*(resolve(preset, {"lr": "0.1"}) for preset in presets))


@pytest.mark.parametrize(
    ("parameters", "step_ms", "expected"), [(110, 9, "pass"), (10, 9, "skip"), (1000, 90, "fail")]
)
def test_the_gate_does_not_pass_a_script_whose_model_is_far_from_the_baselines(parameters, step_ms, expected):
    config = msgspec.structs.replace(command(), baseline=Baseline("b", [SpeedSample(10)], {}, parameters=100))
    run = written(config, {"type": "facts", "parameters": parameters}, steps(loss=[1], step_ms=[step_ms]))
    assert check_statuses(judge(run))["slowdown"] == expected


@pytest.mark.parametrize(
    ("one", "other", "changes", "words"),
    [
        ("tiny-gpt", "gpt2-train", {}, "differs in layers, width, heads, seq_len, vocab_size"),
        ("qwen-smoke", "smollm-smoke", {}, "another workload or model"),
        ("tiny-gpt", "hrm-baseline", {}, "another workload or model"),
        ("hrm-baseline", "hrm-tiered", {"batch_size": "2"}, None),
        ("tiny-gpt", "tiny-gpt", {"engine": "eager", "dtype": "fp32", "width": "512"}, None),
    ],
)
def test_two_presets_are_the_same_work_only_with_the_same_model(one, other, changes, words):
    why = why_other_work(resolve(load(one)), resolve(load(other), changes))
    assert why is None if words is None else words in why


def test_other_work_gets_no_speedup_and_is_refused_as_a_baseline():
    other = recording("script-healthy", config=lambda config: config.update(command=["python", "other.py"]))
    comparison = compared(recording("script-healthy"), other)
    assert comparison.groups[1].speedup is None
    assert "another command, other.py" in comparison.notes[0]
    with pytest.raises(UsageError, match="tiny-gpt, which differs in layers"):
        baseline_of(str(recording("tiny-gpt").path), resolve(load("gpt2-train")))


def test_a_model_of_another_size_is_pointed_out():
    larger = replacing("facts", parameters=5)
    assert "5 parameters against 494,032,768" in compared(recording(), recording(edit=larger)).notes[-1]
    baseline = msgspec.to_builtins(baseline_of(str(recording().path), Run(recording()).config))
    gated = judge(Run(recording(edit=larger, config=lambda config: config.update(baseline=baseline))))
    assert gated.notices[-1] == "Changed since the baseline: parameters 494,032,768 to 5."
