"""Each silent bug is found at its line, and its healthy twin is not. So is a model that does not learn."""

import linecache

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

from support.in_process import small_model, train


def optimized(*layers):
    model = small_model(*layers)
    return model, torch.optim.SGD(model.parameters(), 0.05)


def grads_not_cleared(wrong):
    model, optimizer = optimized()
    for _ in range(6):
        if not wrong:
            optimizer.zero_grad(set_to_none=False)
        model(torch.randn(16, 4)).square().mean().backward()  # blamed
        optimizer.step()


def not_in_optimizer(wrong):
    model = small_model()
    model[2].requires_grad_(wrong)
    optimizer = torch.optim.SGD(model[0].parameters(), 0.05)
    for _ in range(6):
        model.zero_grad()
        model(torch.randn(16, 4)).square().mean().backward()  # blamed
        optimizer.step()


def softmax_before_loss(wrong):
    model, optimizer = optimized()
    for _ in range(6):
        optimizer.zero_grad()
        logits = model(torch.randn(16, 4))
        scores = logits.softmax(1) if wrong else logits  # blamed
        functional.cross_entropy(scores, torch.randint(3, (16,))).backward()
        optimizer.step()


def loss_broadcast(wrong):
    model, optimizer = optimized()
    for _ in range(6):
        optimizer.zero_grad()
        guesses = model(torch.randn(16, 4)).sum(1, keepdim=wrong)
        errors = guesses - torch.randn(16)  # blamed
        (errors**2).mean().backward()
        optimizer.step()


def eval_mode(wrong):
    model, optimizer = optimized(nn.Dropout(0.1))
    train(model, 60, optimizer)
    model.eval()  # blamed
    with torch.no_grad():
        model(torch.randn(16, 4))
    model.train(not wrong)
    train(model, 6, optimizer)


def clip_before_unscale(wrong):
    (model, optimizer), scaler = optimized(), torch.amp.GradScaler("cpu")
    for _ in range(6):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(16, 4)).square().mean()).backward()
        if not wrong:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # blamed
        scaler.step(optimizer)
        scaler.update()


def same_shuffle(wrong):
    (model, optimizer), rows = optimized(), torch.randn(64, 4)
    loader = DataLoader(rows, 16, sampler=DistributedSampler(rows, num_replicas=1, rank=0))
    for epoch in range(3):
        loader.sampler.set_epoch(0 if wrong else epoch)
        for batch in loader:  # blamed
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()


BUGS = [grads_not_cleared, not_in_optimizer, softmax_before_loss, loss_broadcast]
BUGS += [eval_mode, clip_before_unscale, same_shuffle]


@pytest.mark.parametrize("loop", BUGS)
def test_a_silent_bug_is_named_at_its_line(probe, loop):
    loop(wrong=True)
    records = probe.finish()
    (mistake,) = records.of_type("mistake")
    assert len(records.findings) == 1
    assert mistake["kind"] == loop.__name__
    assert linecache.getline(__file__, int(mistake["line"].split()[-1])).endswith("# blamed\n")
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize("loop", BUGS)
def test_its_healthy_twin_is_silent(probe, loop):
    loop(wrong=False)
    records = probe.finish()
    assert (records.mistakes, records.findings, records.notices) == ([], [], [])


def test_weights_that_never_change_are_followed_to_the_last_step(probe):
    model = small_model()
    train(model, 75, torch.optim.SGD(model.parameters(), 0.0))
    evidence = probe.finish().of_type("learning")[-1]
    assert (evidence["changed"], evidence["unchanged_steps"], evidence["zero_rate"]) == (False, 75, True)


def test_a_weight_that_the_last_update_spoils_is_in_the_account(probe):
    model, optimizer = optimized()
    train(model, 70, optimizer)
    optimizer.param_groups[0]["lr"] = float("inf")
    train(model, 1, optimizer)
    records = probe.finish()
    assert (records.account["nan_weights"], records.of_type("learning")[-1]["bad_weight"]) == (
        True,
        "0.weight",
    )
