"""The fast path records what the full path does, with one optimizer or with several."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

from gputui.probe.core.fast_path import FastPath
from support.in_process import WatchedProcess, small_model

STEPS = 240


def loss_of(model, batch=None):
    return model(torch.randn(8, 4) if batch is None else batch).square().mean()


def optimized(rate=0.01):
    model = small_model()
    return model, torch.optim.SGD(model.parameters(), rate)


def turn(model, optimizer, passes=1, divisor=1, batch=None):
    optimizer.zero_grad()
    for _ in range(passes):
        (loss_of(model, batch) / divisor).backward()
    optimizer.step()


def plain():
    pair = optimized()
    for _ in range(STEPS):
        turn(*pair)


def short_groups():
    pair = optimized()
    for step in range(STEPS):
        turn(*pair, passes=1 if step % 3 == 2 else 4, divisor=4)


def rare_double_groups():
    pair = optimized()
    for step in range(STEPS):
        turn(*pair, passes=2 if step > 40 and step % 3 == 2 else 1, divisor=2)


def gan():
    critic, maker = optimized(), optimized(0.02)
    for _ in range(STEPS):
        turn(*critic, passes=2)
        turn(*maker)


def gan_that_skips_a_batch():
    critic, maker = optimized(), optimized(0.02)
    for step in range(STEPS):
        if step % 111 == 110:
            maker[1].zero_grad()
            loss_of(critic[0]).backward()
        turn(*critic, passes=2)
        turn(*maker)


def gan_with_one_loss_for_its_critic():
    (critic, for_critic), (maker, for_maker) = optimized(), optimized(0.02)
    maker.append(torch.nn.Linear(3, 4))
    for _ in range(STEPS):
        fake = maker(torch.randn(8, 4))
        for_critic.zero_grad()
        (loss_of(critic) - loss_of(critic, fake.detach())).backward()
        for_critic.step()
        for_maker.zero_grad()
        loss_of(critic, fake).backward()
        for_maker.step()


def gan_with_a_loader():
    critic, maker = optimized(), optimized(0.02)
    for _ in range(3):
        for batch in DataLoader(torch.randn(8 * STEPS // 3 - 3, 4), batch_size=8):
            turn(*critic, passes=2, batch=batch)
            turn(*maker, batch=batch)


def actor_that_makes_up_its_turns():
    critic, actor = optimized(), optimized()
    for step in range(STEPS):
        turn(*critic)
        for _ in range(2 * (step % 2)):
            turn(*actor)


def critic_with_five_turns():
    critic, maker = optimized(), optimized()
    for step in range(STEPS):
        turn(*critic)
        if step % 5 == 0:
            turn(*maker)


def two_optimizers_on_one_loss():
    model = small_model()
    optimizers = [torch.optim.SGD(layer.parameters(), 0.01) for layer in (model[0], model[2])]
    for _ in range(STEPS):
        model.zero_grad()
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()


def update_with_no_pass():
    critic, maker = optimized(), optimized()
    for step in range(STEPS):
        turn(*critic)
        turn(*maker)
        if step == 150:
            maker[1].step()


def nan_in_one_turn():
    critic, maker = optimized(), optimized()
    for step in range(STEPS):
        turn(*critic, divisor=math.nan if step == 150 else 1)
        turn(*maker)


def recorded(loop, folder):
    folder.mkdir()
    torch.manual_seed(0)
    process = WatchedProcess(folder / "records")
    try:
        loop()
    finally:
        records = process.finish()
    series = {name: records.series(name) for name in ("loss", "loss_1", "loss_2", "lr")}
    if loop is gan_with_a_loader:  # Other loops have samples only in the steps that are timed.
        series["samples"] = records.series("samples")
    account = {key: records.account[key] for key in ("passes", "updates", "blind_updates", "unread_passes")}
    return series, account, [record["step"] for record in records.of_type("nonfinite")]


@pytest.mark.parametrize(
    "loop",
    [
        *(plain, short_groups, gan, gan_with_a_loader, actor_that_makes_up_its_turns, critic_with_five_turns),
        *(gan_that_skips_a_batch, gan_with_one_loss_for_its_critic),
        *(rare_double_groups, two_optimizers_on_one_loss, update_with_no_pass, nan_in_one_turn),
    ],
)
def test_it_records_what_the_full_path_does(probe, tmp_path, monkeypatch, loop):
    probe.detach()  # Only its variables are needed.
    taken, after_update = [], FastPath.after_update

    def counted(self, optimizer):
        taken.append(after_update(self, optimizer))
        return taken[-1]

    monkeypatch.setattr(FastPath, "after_update", counted)
    fast = recorded(loop, tmp_path / "fast")
    monkeypatch.setattr(FastPath, "enter", lambda *arguments: None)
    (tmp_path / "rank.0").unlink()  # Or the steps would be counted on.
    assert fast == recorded(loop, tmp_path / "full")
    assert len(fast[0]["loss"]) == STEPS
    assert any(taken)
