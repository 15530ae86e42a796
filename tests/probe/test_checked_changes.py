"""The check that each speed-up for a model passes before it is used, and `no_checkpointing`."""

import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gputui.protocol.speedups import SpeedUp
from gputui.speedups import budgets, fused_optimizer, switches, vram
from gputui.speedups.check import footprint
from gputui.speedups.models import compile as compiling
from gputui.speedups.models.compile import repeated_blocks
from gputui.speedups.models.process_switches import CudnnBenchmark, Tf32
from support.in_process import small_model, train


class Pictures(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.conv, self.norm, self.flatten = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), flatten
        self.calls, self.log = 0, []

    def forward(self, x):
        self.calls += 1
        self.log.append(random.random())
        return self.flatten(self.norm(self.conv(x))) + 1e-3 * torch.rand(1)


def train_on_pictures(flatten, sizes=(6,) * 6):
    """Returns all that the training leaves."""
    torch.manual_seed(0), random.seed(0)
    model, hooked = Pictures(flatten), []
    model.conv.weight.register_hook(lambda gradient: hooked.append(None))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for size in sizes:
        optimizer.zero_grad()
        model(torch.randn(4, 3, size, size))[:, :8].exp().mean().backward()
        optimizer.step()
    values = torch.cat([value.flatten() for value in model.state_dict().values()]).tolist()
    return pytest.approx(values, abs=1e-5), model.calls, model.log, len(hooked), torch.rand(1).item()


def assert_it_ends_as_bare(apply, *arguments):
    values, *rest = train_on_pictures(*arguments)
    applier = apply(SpeedUp.CHANNELS_LAST)
    other_values, *other_rest = train_on_pictures(*arguments)
    assert (values, rest) == (other_values.expected, other_rest)
    return applier.board


def test_a_check_leaves_no_trace_in_weights_buffers_attributes_hooks_or_generators(apply, notices):
    board = assert_it_ends_as_bare(apply, lambda x: x.flatten(1))
    assert (board.in_use, notices) == ({SpeedUp.CHANNELS_LAST}, [])


def as_it_lies(x):
    return x.as_strided((len(x), x[0].numel()), (x[0].numel(), 1))


@pytest.mark.parametrize(
    ("flatten", "sizes", "words"),
    [
        (lambda x: x.view(len(x), -1), (6,) * 6, "it raised RuntimeError: view size"),
        (as_it_lies, (6,) * 6, "its outputs differ from the plain ones"),
        (
            lambda x: as_it_lies(x) if x.shape[2] > 9 else x.flatten(1),
            (6, 6, 6, 6, 20, 6),
            "its outputs differ",
        ),
    ],
    ids=["raises", "differs", "differs_at_a_new_size"],
)
def test_one_that_goes_wrong_is_turned_off_in_time(apply, notices, flatten, sizes, words):
    board = assert_it_ends_as_bare(apply, flatten, sizes)
    assert board.in_use == set() and notices[0].startswith(f"channels_last was turned off at step 1: {words}")


@pytest.fixture
def cudnn(monkeypatch):
    """The CPU passes for a GPU, so that the switches are set."""
    monkeypatch.setattr(switches, "on_cuda", lambda weights: True)
    monkeypatch.setattr(switches, "is_before_ampere", lambda weights: False)
    for switch in (CudnnBenchmark, Tf32):
        monkeypatch.setattr(switch, "set_aside", None)
    for flag in ("benchmark", "deterministic"):
        monkeypatch.setattr(torch.backends.cudnn, flag, False)
    yield torch.backends.cudnn
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("is_faulty", [False, True])
def test_cudnns_timed_algorithms_are_not_used_again_if_they_differ(apply, notices, cudnn, is_faulty):
    apply(SpeedUp.CUDNN_BENCHMARK)
    train_on_pictures(lambda x: x.flatten(1) * (1.01 if is_faulty and not cudnn.deterministic else 1))
    assert (cudnn.benchmark, cudnn.deterministic) == (not is_faulty, is_faulty)
    assert [notice.split(" at step")[0] for notice in notices] == [
        "cudnn_benchmark was turned off"
    ] * is_faulty


def test_a_model_that_cannot_be_checked_gets_cudnns_own_settings_back(apply, cudnn):
    applier = apply(SpeedUp.CUDNN_BENCHMARK)
    model = nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 3, 2), nn.Flatten())
    model[2].register_full_backward_hook(lambda *_: None)
    train(model)
    assert (applier.board.in_use, cudnn.benchmark, cudnn.deterministic) == (set(), False, False)


def test_a_check_leaves_the_precision_that_the_script_has_since_set(apply, cudnn, monkeypatch):
    monkeypatch.setattr(budgets.RecheckTimer, "is_due", True)
    applier = apply(SpeedUp.TF32)
    optimizer = torch.optim.SGD((model := small_model()).parameters(), 0.05)
    train(model, optimizer=optimizer)
    assert applier.board.in_use == {SpeedUp.TF32}
    torch.set_float32_matmul_precision("highest")
    train(model, optimizer=optimizer)
    assert torch.get_float32_matmul_precision() == "highest"


def test_only_the_one_that_goes_wrong_is_turned_off(apply):
    applier = apply(SpeedUp.CHANNELS_LAST, SpeedUp.BF16)
    train_on_pictures(lambda x: x.view(len(x), -1))
    assert (applier.board.in_use, list(applier.board.turned_off)) == ({SpeedUp.BF16}, [SpeedUp.CHANNELS_LAST])


@pytest.mark.parametrize("in_a_recheck", [False, True])
def test_one_that_raises_later_gives_way_and_the_scripts_own_error_does_not_count(
    apply, notices, monkeypatch, in_a_recheck
):
    class Touchy(nn.Linear):
        fault = None

        def forward(self, x):
            if self.fault == "always" or (self.fault and torch.is_autocast_enabled("cpu")):
                raise RuntimeError("no kernel")
            return super().forward(x)

    monkeypatch.setattr(budgets.RecheckTimer, "is_due", False)
    apply(SpeedUp.BF16)
    train(model := Touchy(4, 3))
    model.fault = "always"
    with pytest.raises(RuntimeError, match="no kernel"):
        model(torch.randn(16, 4))
    assert notices == []
    model.fault = "under autocast"
    monkeypatch.setattr(budgets.RecheckTimer, "is_due", in_a_recheck)
    train(model)
    assert notices == ["bf16 was turned off at step 1: it raised RuntimeError: no kernel."]


def test_a_difference_that_only_a_recheck_finds_puts_earlier_steps_in_doubt(apply, notices, monkeypatch):
    class Drifting(nn.Linear):
        scale = 1

        def forward(self, x):
            return super().forward(x) * (self.scale if torch.is_autocast_enabled("cpu") else 1)

    monkeypatch.setattr(budgets.RecheckTimer, "is_due", True)
    applier = apply(SpeedUp.BF16)
    train(model := Drifting(4, 3))
    assert (applier.board.in_use, notices) == ({SpeedUp.BF16}, [])
    model.scale = 10
    train(model)
    assert applier.board.in_use == set()
    assert [notice.endswith("Earlier steps may be wrong.") for notice in notices] == [True]


def test_a_fused_update_that_differs_is_not_used(apply, notices, monkeypatch):
    monkeypatch.setitem(fused_optimizer._FUSED, "lr", 0.5)
    apply(SpeedUp.FUSED_OPTIMIZER)
    train(model := small_model(), optimizer=(optimizer := torch.optim.Adam(model.parameters())))
    assert not optimizer.param_groups[0]["fused"]
    assert notices == ["fused_optimizer was turned off at step 1: its update differs from the plain one."]


def test_repeated_checks_take_under_a_hundredth_of_the_time(monkeypatch):
    now_s = 1_000.0
    monkeypatch.setattr(budgets.time, "monotonic", lambda: now_s)
    monkeypatch.setattr(budgets.RecheckTimer, "_running", set())
    timers, checking_s = [budgets.RecheckTimer() for _ in range(5)], 0
    for _ in range(100_000):
        now_s += 1
        budgets.RecheckTimer.count_a_step()
        for timer in (timer for timer in timers if timer.is_due):
            with timer.spending():
                now_s, checking_s = now_s + 1, checking_s + 1
    assert 500 < checking_s < 1_000


def test_long_steps_are_not_all_spent_on_a_quick_check(monkeypatch):
    now_s, checked = 1_000.0, []
    monkeypatch.setattr(budgets.time, "monotonic", lambda: now_s)
    monkeypatch.setattr(budgets.RecheckTimer, "_running", set())
    timer = budgets.RecheckTimer()
    for step in range(50):
        if timer.is_due:
            checked.append(step)
            with timer.spending():
                now_s += 0.002
        now_s += 1.5
        timer.count_a_step()
    assert checked == [0, 20, 40]


def test_compiling_takes_the_repeated_blocks_of_a_stack():
    stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 3, enable_nested_tensor=False)
    assert repeated_blocks(nn.Sequential(nn.Linear(4, 8), stack)) == list(stack.layers)
    assert repeated_blocks(small_model()) == []


def test_a_model_is_compiled_whole_if_its_like_blocks_have_most_weights_but_few_layers():
    def stage(width, depth):
        return nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, width) for _ in range(depth)))

    assert repeated_blocks(nn.Sequential(stage(8, 2), stage(64, 3), stage(16, 2))) == []


def test_a_hook_that_comes_after_compiling_is_called(apply, monkeypatch):
    compile_it = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_it(function, backend="eager"))
    board = apply(SpeedUp.COMPILE).board
    train(model := small_model(), 5)
    model[-1].register_forward_hook(lambda module, inputs, output: 0 * output)
    assert SpeedUp.COMPILE in board.in_use and not model(torch.randn(16, 4)).any()


def test_a_block_that_checkpoints_itself_has_its_parts_compiled(apply, monkeypatch):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = nn.LayerNorm(4), nn.Linear(4, 4)

        def forward(self, x):
            return checkpoint(lambda x: self.linear(self.norm(x)), x, use_reentrant=False)

    compiled = []
    monkeypatch.setattr(compiling, "_compiled", lambda module: compiled.append(module) or module.forward)
    apply(SpeedUp.COMPILE)
    train(model := nn.Sequential(Block(), Block(), Block(), nn.Linear(4, 3)), 5)
    assert set(compiled) == {part for block in model[:3] for part in block.children()}


# no_checkpointing


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.first, self.is_reentrant, self.runs = nn.Linear(4, 4), is_reentrant, 0
        self.block = nn.Sequential(nn.Linear(4, 1_000), nn.Tanh(), nn.Dropout(), nn.Linear(1_000, 3))

    def run_block(self, x):
        self.runs += 1
        return self.block(x)

    def forward(self, x):
        return checkpoint(self.run_block, self.first(x), use_reentrant=self.is_reentrant)


def runs_of_the_block(model, rows):
    """In each step, and the weights at the end."""
    optimizer, runs = torch.optim.SGD(model.parameters(), 0.01), []
    for count in rows:
        model.runs = 0
        optimizer.zero_grad()
        model(torch.randn(count, 4)).square().mean().backward()
        optimizer.step()
        runs.append(model.runs)
    return runs, torch.cat([weight.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_only_batches_that_fit_go_without_checkpointing(apply, monkeypatch, is_reentrant):
    rows = [10, 10, 10, 10, 1_000, 10, 50, 900, 5]
    _, bare = runs_of_the_block(Checkpointed(is_reentrant), rows)
    monkeypatch.setattr(vram.resources, "spare_ram_bytes", lambda: 2_000_000)  # A row needs 12,000.
    apply(SpeedUp.NO_CHECKPOINTING)
    torch.manual_seed(0)
    runs, weights = runs_of_the_block(Checkpointed(is_reentrant), rows)
    assert (runs, weights.equal(bare)) == ([2, 2, 1, 1, 2, 1, 1, 2, 1], True)


def test_a_batch_is_checkpointed_again_when_the_memory_has_gone(apply, monkeypatch):
    apply(SpeedUp.NO_CHECKPOINTING)
    model = Checkpointed(is_reentrant=False)
    assert runs_of_the_block(model, [10] * 4)[0][-1] == 1
    monkeypatch.setattr(vram.resources, "spare_ram_bytes", lambda: 100_000)
    assert runs_of_the_block(model, [10])[0] == [2]


def test_the_scripts_own_error_in_a_call_is_not_met_twice(apply):
    apply(SpeedUp.NO_CHECKPOINTING)
    runs_of_the_block(model := Checkpointed(is_reentrant=False), [10] * 4)
    model.block.append(nn.Unflatten(1, (2, 2)))
    model.runs = 0
    with pytest.raises(RuntimeError):
        model(torch.randn(10, 4))
    assert model.runs == 1


def test_a_large_model_that_moves_its_own_weights_is_not_run_twice(apply, notices, monkeypatch):
    class Averaging(Checkpointed):
        def forward(self, x):
            self.first.bias.data.add_(1)
            return super().forward(x)

    monkeypatch.setattr(footprint, "MOST_SAVED_BYTES", 0)
    apply(SpeedUp.NO_CHECKPOINTING)
    assert runs_of_the_block(Averaging(is_reentrant=False), [10] * 5)[0] == [2] * 5
    assert "cannot be run twice to check it, as each call changes its weights" in notices[0]
