"""`replay` on the CPU, with a stand-in for CUDA graphs. tests/gpu/test_speedup_traps.py has the real ones."""

import contextvars
import copy
import gc
import io
import random
import threading
import time
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from gputui.protocol.notices import why_no_pass
from gputui.protocol.speedups import SpeedUp, in_order
from gputui.speedups import budgets, vram
from gputui.speedups.check import rehearsal
from gputui.speedups.replay import call_kind, feeding, lean_layers
from gputui.speedups.switchboard import WatchedJob
from support.host_graphs import HostGraph, bare_and_replayed
from support.in_process import small_model, train
from support.traps import seeds

STEPS = 16
pytestmark = pytest.mark.usefixtures("host_graphs")


@pytest.mark.parametrize("seed", [seed for seed in (*range(32), 106) if seeds.names_for(seed)])
def test_a_training_full_of_traps_ends_as_it_does_bare(apply, seed):
    report = seeds.try_seed(seed, "cpu", lambda seed: apply(*in_order(seeds.NAMED)))
    assert not report.problems, str(report)


def test_the_whole_model_is_replayed_after_a_few_plain_steps_and_so_is_its_update(apply, notices, replayed):
    bare, losses = bare_and_replayed(apply, lambda: train(small_model(nn.Dropout()), STEPS))
    assert (losses, notices) == (bare, [])
    assert replayed == [("Sequential", (16, 4))] * (STEPS - 7)
    assert HostGraph.replays > 2.9 * len(replayed)


def test_replayed_backward_passes_stay_on_the_scripts_thread_and_the_setting_is_put_back(apply):
    model, is_handed_over = small_model(), []
    next(model.parameters()).register_hook(
        lambda gradient: is_handed_over.append(torch.autograd.is_multithreading_enabled())
    )
    apply(SpeedUp.REPLAY)
    train(model, STEPS)
    assert (is_handed_over[0], is_handed_over[-1]) == (True, False)
    with pytest.raises(RuntimeError, match="does not require grad"):
        torch.zeros(()).backward()
    assert torch.autograd.is_multithreading_enabled()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.calls = small_model(), 0

    def forward(self, x):
        self.calls += 1
        return self.body(x)


class Waiting(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x if x.abs().max() < 100 else x / 100)


def test_what_runs_in_a_garbage_collection_is_not_taken_for_the_models_code(apply, replayed):
    thresholds = gc.get_threshold()
    gc.callbacks.append(reads_the_clock := lambda *_: time.perf_counter())
    gc.set_threshold(1, 10, 1_000_000)
    try:
        apply(SpeedUp.REPLAY)
        train(steps=STEPS)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(reads_the_clock)
    assert replayed == [("Sequential", (16, 4))] * (STEPS - 7)


def test_a_model_that_counts_its_calls_has_its_parts_replayed_and_counts_no_check(apply, replayed):
    apply(SpeedUp.REPLAY)
    train(model := Counting(), STEPS)
    assert (model.calls, set(replayed)) == (STEPS, {("Sequential", (16, 4))})


def test_every_module_that_a_capture_failed_in_is_passed_over_at_once(apply, replayed):
    apply(SpeedUp.REPLAY)
    train(nn.Sequential(nn.Sequential(Waiting(small_model()))), STEPS)
    assert replayed == [("Sequential", (16, 4))] * (STEPS - 10)


def test_a_graph_that_differs_from_the_plain_call_is_never_used(apply, notices, monkeypatch, replayed):
    monkeypatch.setattr(feeding.Feeder, "fill", lambda feeder, inputs, tensors: None)
    bare, losses = bare_and_replayed(apply, lambda: train(nn.Linear(4, 3), 30))
    assert (losses, replayed) == (bare, [])
    assert "for Linear, when it is replayed, its outputs differ from the plain ones" in notices[0]


@pytest.mark.parametrize(
    ("name", "members"),
    [
        ("triton_layers", {"__file__": "/project/triton_layers.py"}),
        ("configs", {"__spec__": "a folder's", "__file__": None, "__path__": ["/project/configs"]}),
        ("library", {"__file__": "/venv/site-packages/library.py"}),
    ],
)
def test_a_setting_is_watched_in_any_module(apply, replayed, name, members):
    vars(module := types.ModuleType(name)).update(members)
    module.settings = type("Settings", (), {"__module__": name})()
    module.settings.scale = 1

    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * module.settings.scale

    apply(SpeedUp.REPLAY)
    train(model := Scaled(4, 3), STEPS)
    module.settings.scale = 0
    assert replayed and not model(torch.randn(16, 4)).any()


def test_a_change_that_no_watch_can_see_is_found_by_the_next_check_and_bars_a_pass(apply, monkeypatch):
    hidden, notices = bytearray([1]), []

    class Hiding(nn.Linear):
        def forward(self, x):
            return super().forward(x) * hidden[0]

    apply(SpeedUp.REPLAY, job=WatchedJob(lambda *notice: notices.append(notice), lambda _: None, lambda: 0))
    train(model := Hiding(4, 3), STEPS)
    hidden[0] = 0
    monkeypatch.setattr(budgets.RecheckTimer, "is_due", True)
    assert not model(torch.randn(16, 4)).any()
    topic, text = notices[-1]
    assert why_no_pass(topic) and text.startswith("replay was turned off at step 1: its outputs differ")


def test_nothing_is_captured_where_there_is_no_room(apply, notices, monkeypatch, replayed):
    monkeypatch.setattr(vram.Vram, "room_for_graphs_bytes", lambda vram: 0)
    apply(SpeedUp.REPLAY)
    train(steps=30)
    assert (replayed, notices) == (
        [],
        ["replay takes only the update: there is no room for its graphs in the VRAM."],
    )


def test_copies_and_checkpoints_hold_nothing_of_gputuis(apply):
    apply(SpeedUp.REPLAY)
    optimizer = torch.optim.Adadelta((model := small_model()).parameters())
    train(model, STEPS, optimizer)
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin[-1].weight), nn.init.zeros_(twin[-1].bias)
    torch.save([model, optimizer], stored := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert not twin(torch.randn(16, 4)).any() and b"gputui" not in stored.getvalue()
    assert not optimizer.param_groups[0]["capturable"]
    assert {state["step"].item() for state in optimizer.state.values()} == {STEPS}


def test_a_dropped_model_is_freed_by_the_time_that_the_next_is_trained(apply):
    apply(SpeedUp.REPLAY)
    gc.disable()
    try:
        train(model := small_model(), STEPS)
        weight, model = weakref.ref(model[0].weight), None
        train(steps=1)
        assert weight() is None
    finally:
        gc.enable()


def test_a_module_that_gives_no_gradient_keeps_no_input_alive(apply, replayed):
    apply(SpeedUp.REPLAY)
    train(steps=5)
    frozen = nn.Linear(4, 4).requires_grad_(False)
    frozen.register_forward_pre_hook(lambda module, inputs: inputs[0].detach())
    torch.optim.SGD(small_model().parameters())  # It looks for models again.
    for _ in range(STEPS):
        frozen(leaf := torch.randn(2, 4, requires_grad=True))
    reference, leaf = weakref.ref(leaf), None
    assert replayed[-1] == ("Linear", (2, 4)) and reference() is None


def test_a_model_whose_tree_is_kept_is_freed_by_the_scripts_own_collection(apply):
    apply(SpeedUp.REPLAY)
    train(model := small_model(nn.Linear(8, 8)), STEPS)
    for _ in range(9):
        list(model.parameters())
    weight, model = weakref.ref(model[0].weight), None
    gc.collect()
    assert weight() is None


def test_a_call_that_runs_out_of_memory_is_made_again_with_that_of_the_graphs(apply, notices, monkeypatch):
    pools, make = weakref.WeakSet(), vram.Vram.new_pool
    monkeypatch.setattr(vram.Vram, "new_pool", lambda *args: (pool := make(*args), pools.add(pool))[0])

    def fail_beside_graphs(module, inputs):
        if pools:
            raise torch.OutOfMemoryError("no room")

    apply(SpeedUp.REPLAY)
    train(model := small_model(), STEPS)
    (loss := model(torch.randn(16, 4)).sum()).backward()
    model.register_forward_pre_hook(fail_beside_graphs)
    assert len(pools) == 1 and model.eval()(torch.randn(99, 4)).shape == (99, 3) and loss.grad_fn
    assert notices == ["replay was turned off at step 1: it raised OutOfMemoryError: no room."]


def test_a_check_does_not_take_back_the_draws_of_another_thread(apply, monkeypatch, replayed):
    drawn, run = [], rehearsal.backward
    monkeypatch.setattr(rehearsal, "backward", lambda *args: (drawn.append(random.random()), run(*args)))
    apply(SpeedUp.REPLAY)
    train(steps=STEPS)
    assert replayed and len({*drawn, random.random()}) == len(drawn) + 1 > 1


def test_an_update_follows_state_that_the_script_has_moved(apply):
    def run():
        optimizer = torch.optim.SGD((model := small_model()).parameters(), 0.05, momentum=0.9)
        train(model, STEPS, optimizer)
        for state in optimizer.state.values():
            state["momentum_buffer"].data = torch.ones_like(state["momentum_buffer"])
        return train(model, STEPS, optimizer)

    bare, losses = bare_and_replayed(apply, run)
    assert losses == bare


@pytest.mark.parametrize("place", ["tensor", "set", "thread", "context"])
def test_state_in_odd_places_is_watched(apply, replayed, place):
    def run():
        chosen, local, context = {1}, threading.local(), contextvars.ContextVar("gain", default=1)

        class Odd(nn.Linear):
            def forward(self, x):
                return super().forward(x) * self.weight.gain * max(chosen) * local.gain * context.get()

        model = Odd(4, 3)
        model.weight.gain = local.gain = 1
        train(model, STEPS)
        {
            "tensor": lambda: setattr(model.weight, "gain", 2),
            "set": lambda: chosen.symmetric_difference_update({1, 2}),
            "thread": lambda: setattr(local, "gain", 2),
            "context": lambda: context.set(2),
        }[place]()
        return train(model)

    bare, losses = bare_and_replayed(apply, run)
    assert losses == bare and replayed


def test_a_class_whose_metaclass_answers_for_it_is_no_change(apply, replayed, notices):
    """NumPy 2.5's types are such: each gives a `__doc__` that is not the one it holds."""

    class Answering(type):
        gain = property(lambda kind: vars(kind)["gain"] / 2)

    class Settings(metaclass=Answering):
        gain = 3.0

    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * Settings.gain

    bare, losses = bare_and_replayed(apply, lambda: train(Scaled(4, 3), STEPS))
    assert losses == bare and replayed and not notices


def test_a_script_that_makes_a_model_for_every_few_steps_stops_being_studied(apply, monkeypatch):
    monkeypatch.setattr(budgets, "_FIRST_SET_UPS", 12)
    apply(SpeedUp.REPLAY)
    for _ in range(5):
        before = HostGraph.replays
        train(steps=8)
    assert HostGraph.replays == before > 0


def test_a_kept_walk_of_the_tree_follows_every_change_to_it(apply):
    apply(SpeedUp.REPLAY)
    train(model := small_model(nn.Linear(8, 8), nn.Dropout()), STEPS)
    changes = [
        lambda: model.append(nn.Linear(3, 3)),
        lambda: setattr(model[4], "bias", None),
        lambda: setattr(model[4], "weight", nn.Parameter(torch.ones(3, 8))),
        model[3].eval,
    ]
    for change in changes:
        for _ in range(40):
            list(model.parameters())
        change()
        walked = [weight for part in model for weight in part.parameters(recurse=False)]
        assert list(map(id, model.parameters())) == list(map(id, walked))
        assert all(part.training for part in model.train())


def test_a_compiled_model_can_be_walked_and_switched(apply):
    apply(SpeedUp.REPLAY)
    train(steps=STEPS)
    model = torch.compile(small_model(nn.Linear(8, 8)), backend="eager")
    for _ in range(9):
        list(model.parameters())
    assert [model.train().training, model.eval().training, model.train().training] == [True, False, True]


# Padding


class Words(nn.Module):
    def __init__(self, pooling):
        super().__init__()
        self.table, self.head, self.pooling = nn.Embedding(9, 8), nn.Linear(8, 9), pooling

    def forward(self, ids):
        return self.head(self.pooling(nn.functional.dropout(self.table(ids), 0.3)))


def train_on_words(model, lengths=(100, *range(40, 64))):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for length in (60, 61, 62, 63, *lengths):
        optimizer.zero_grad()
        model(torch.randint(1, 9, (2, length))).square().mean().backward()
        optimizer.step()
    return torch.cat([*(weight.detach().flatten() for weight in model.parameters()), torch.rand(1)])


def test_padded_tokens_get_the_dropout_masks_of_their_own_length(apply, replayed):
    bare, weights = bare_and_replayed(apply, lambda: train_on_words(Words(lambda x: x.cumsum(1) / 9)))
    assert (set(replayed), len(replayed) > 18) == ({("Words", (2, 64))}, True)
    assert torch.allclose(weights, bare, atol=1e-6)


@pytest.mark.parametrize(
    "pooling",
    [lambda x: x / x.shape[1], lambda x: x + 1e-6 * x.flip(1)],
    ids=["counts_the_positions", "barely_sees_the_padding"],
)
def test_a_model_that_padding_would_change_is_not_padded(apply, replayed, pooling):
    bare, weights = bare_and_replayed(apply, lambda: train_on_words(Words(pooling)))
    assert (replayed, weights.equal(bare)) == ([], True)


def test_a_length_that_comes_late_and_seldom_takes_a_longer_graph(apply, replayed):
    lengths = (100, *range(40, 64), *range(40, 64), 20, 21)
    bare, weights = bare_and_replayed(apply, lambda: train_on_words(Words(lambda x: x), lengths))
    assert replayed[-2:] == [("Words", (2, 64))] * 2 and torch.allclose(weights, bare, atol=1e-6)


def test_tune_is_told_when_padding_needs_dropout_masks(apply):
    board = apply(SpeedUp.REPLAY).board
    train_on_words(Words(lambda x: x))
    assert board.pads_with_dropout


def test_no_batch_is_padded_beyond_the_longest_that_the_script_has_run(apply, replayed):
    apply(SpeedUp.REPLAY)
    train_on_words(Words(lambda x: x), lengths=(70, 30, 31, 32, 33, 66, 67))
    assert max(shape[1] for _, shape in replayed) == 70


# Lean layers


def lora_on_llama(dtype=torch.float32):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, use_cache=False, **sizes)).to(dtype)
    settings = LoraConfig(
        r=2, lora_alpha=6, lora_dropout=0.1, target_modules="all-linear", init_lora_weights=False
    )
    model = get_peft_model(model, settings).train()
    optimizer, losses = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], 0.1), []
    for length in range(20, 20 + STEPS - 4):
        ids = torch.randint(1, 32, (2, length))
        with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
            loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-3)])
def test_lora_is_captured_in_its_lean_form_with_the_same_losses(
    apply, monkeypatch, replayed, dtype, tolerance
):
    used = set()
    for name in ("_lora", "_rms_norm"):
        lean = getattr(lean_layers, name)
        monkeypatch.setattr(
            lean_layers,
            name,
            lambda *args, lean=lean: (HostGraph.is_capturing and used.add(lean)) or lean(*args),
        )
    bare, losses = bare_and_replayed(apply, lambda: lora_on_llama(dtype))
    assert (set(replayed), len(used)) == ({("PeftModel", (2, 32))}, 2)
    assert losses == pytest.approx(bare, rel=tolerance)


def test_a_lean_form_that_is_wrong_gives_way_to_the_models_own(apply, monkeypatch, replayed):
    monkeypatch.setattr(lean_layers, "_rms_norm", lambda norm, hidden_states: hidden_states)
    bare, losses = bare_and_replayed(apply, lora_on_llama)
    assert set(replayed) == {("PeftModel", (2, 32))}
    assert losses == pytest.approx(bare, rel=1e-6)


def test_torchs_transformer_is_captured_whole(apply, replayed):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(4, 1, 8), 2, enable_nested_tensor=False
            )
            self.mask = nn.Transformer.generate_square_subsequent_mask(16)

        def forward(self, x):
            return self.stack(x, mask=self.mask)[:, 0]

    bare, losses = bare_and_replayed(apply, lambda: train(Model(), STEPS))
    assert (set(replayed), losses) == ({("Model", (16, 4))}, pytest.approx(bare, rel=1e-5))


# What the probe sees


def test_flops_tokens_and_losses_are_those_of_the_plain_steps(probe, apply, replayed):
    apply(SpeedUp.REPLAY)
    model = Words(lambda x: x)
    lengths = [20, 40, 30, 50, 100, *range(40, 60)]
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), {}
    for step, length in enumerate(lengths, 1):
        optimizer.zero_grad()
        (loss := model(torch.randint(1, 9, (2, length))).square().mean()).backward()
        optimizer.step()
        losses[step] = loss.item()
    records = probe.finish()
    late = range(12, len(lengths) + 1)
    assert len(replayed) >= len(late) and records.series("loss") == pytest.approx(losses)
    assert [records.series("tokens_in_step")[step] for step in late] == [
        2 * lengths[step - 1] for step in late
    ]
    assert [records.series("flops_in_step")[step] for step in late] == [
        3 * 2 * 8 * 9 * 2 * lengths[step - 1] for step in late
    ]


def test_training_on_in_eval_mode_is_still_found(probe, apply, replayed):
    apply(SpeedUp.REPLAY)
    optimizer = torch.optim.SGD((model := small_model(nn.Dropout())).parameters(), 0.05)
    train(model, STEPS, optimizer)
    with torch.no_grad():
        model.eval()(torch.randn(16, 4))
    train(model, STEPS, optimizer)
    assert (probe.finish().mistakes, len(replayed) > STEPS) == (["eval_mode"], True)


@pytest.mark.parametrize(
    ("stalls", "wait_s", "verdict"),
    [(2, 1, None), (9, 0.003, None), (9, 1, "the model already keeps the GPU busy")],
)
def test_a_gpu_counts_as_busy_only_if_it_stays_so_through_long_calls(monkeypatch, stalls, wait_s, verdict):
    monkeypatch.undo()
    clock, waits = [0.0], iter([0, wait_s] * stalls + [0] * 9)
    monkeypatch.setattr(call_kind.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cpu, "synchronize", lambda device: clock.__setitem__(0, clock[0] + next(waits)))
    kind = call_kind.CallKind(torch.device("cpu"))
    for _ in range(4):
        kind.note((), [])
        kind.studying(lambda: clock.__setitem__(0, clock[0] + 0.001), None, None, mock.Mock())()
    assert kind.why_no_gain(is_asked_for=False) == verdict
