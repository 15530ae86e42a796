"""The speed-ups by themselves, with no probe and no recorder."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from gputui.protocol.speedups import SpeedUp
from support.in_process import small_model, train


def train_with_adam():
    torch.manual_seed(0)
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters())
    return train(model, optimizer=optimizer), optimizer


def test_a_fused_optimizer_gives_the_same_losses(apply, notices):
    bare, _ = train_with_adam()
    apply(SpeedUp.FUSED_OPTIMIZER)
    fused, optimizer = train_with_adam()
    assert (optimizer.param_groups[0]["fused"], notices) == (True, [])
    assert fused == pytest.approx(bare)


def test_fusing_is_taken_back_for_a_gradient_with_another_layout(apply, notices):
    apply(SpeedUp.FUSED_OPTIMIZER)
    _, optimizer = train_with_adam()
    weight = optimizer.param_groups[0]["params"][0]
    weight.grad = weight.grad.t().contiguous().t()
    optimizer.step()
    assert not optimizer.param_groups[0]["fused"]
    assert notices[0].startswith("fused_optimizer was turned off at step 1: a weight lies")


def test_bf16_is_only_for_training_calls_and_stays_out_of_copies(apply):
    apply(SpeedUp.BF16)
    model, batch, inner_types = small_model(), torch.randn(2, 4), []
    model[0].register_forward_hook(lambda module, inputs, output: inner_types.append(output.dtype))
    train(model)
    inner_types.clear()
    outputs = [model(batch), copy.deepcopy(model)(batch), model.eval()(batch)]
    assert inner_types == [torch.bfloat16, torch.float32, torch.float32]
    assert {output.dtype for output in outputs} == {torch.float32}


def test_channels_last_changes_the_layout_inside_and_not_the_result(apply):
    model, images, layouts = nn.Sequential(nn.Conv2d(3, 4, 3)), torch.randn(2, 3, 8, 8), []
    bare = model(images)
    model[0].register_forward_pre_hook(lambda module, inputs: layouts.append(inputs[0].is_contiguous()))
    apply(SpeedUp.CHANNELS_LAST)
    output = [model(images) for _ in range(3)][-1]
    assert (layouts, output.is_contiguous()) == ([True, True, False], True)
    assert torch.allclose(output, bare, atol=1e-5)


def test_an_optimizer_that_the_script_drops_is_freed_at_once(apply):
    torch.optim.SGD(small_model().parameters())  # The first one's imports leave cycles.
    apply(SpeedUp.FUSED_OPTIMIZER)
    reference = weakref.ref(torch.optim.SGD(small_model().parameters()))
    assert reference() is None


def test_one_that_does_not_apply_says_why(apply, notices):
    apply(SpeedUp.TF32, SpeedUp.WORKERS)
    train()
    assert sorted(notices) == [
        "tf32 was not applied: it does not train on an NVIDIA GPU.",
        "workers was not applied: it trains with no DataLoader.",
    ]


def test_workers_leave_a_stream_that_each_would_repeat(apply):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    applier = apply(SpeedUp.WORKERS)
    assert list(DataLoader(Stream(), batch_size=None)) == [0, 1, 2, 3]
    assert "each worker would repeat all of it" in applier.board.why_not()[SpeedUp.WORKERS]


@pytest.mark.parametrize("change", ["new_weight", "state_dropped"])
def test_fused_sgd_gives_way_for_a_weight_with_no_momentum_yet(apply, change):
    def run():
        torch.manual_seed(0)
        model = small_model()
        optimizer = torch.optim.SGD(model[0].parameters(), 0.05, momentum=0.9)
        train(model, optimizer=optimizer)
        if change == "new_weight":
            optimizer.param_groups[0]["params"].append(model[2].weight)
        else:
            del optimizer.state[model[0].bias]
        return train(model, optimizer=optimizer), optimizer.param_groups[0]["fused"]

    bare, _ = run()
    apply(SpeedUp.FUSED_OPTIMIZER)
    assert run() == (pytest.approx(bare), True)
