"""Each step gets the FLOPs that torch's own counter finds, or none does. Tokens and samples are exact."""

import gc

import pytest
import torch
from scripts import work as loops

from gputui.probe.observers.flops.cost_model import CostModel, InputSize
from gputui.probe.observers.flops.formulas import Flops, Uncountable
from support import work
from support.in_process import small_model, train

STEPS = 12
UNCOUNTABLE = dict(work.UNCOUNTABLE)
if not hasattr(torch._C._autograd.SavedTensor, "data"):  # An older torch hides a frozen kernel's shape.
    UNCOUNTABLE["convolutional_gan"] = "shapes are hidden"


@pytest.fixture(autouse=True)
def no_earlier_models():
    """Beside compiled code, any model in the process could be running unseen."""
    gc.collect()


def timed_steps(records, steps):
    return sorted(set(range(1, steps + 1)) - {*records.series("warmup"), *records.series("profiled")})


@pytest.mark.parametrize("name", work.LOOPS)
def test_a_loop_is_counted_right_and_runs_as_it_does_bare(name, request, monkeypatch):
    monkeypatch.setattr(loops, "STEPS", STEPS)
    bare = loops.bare(name)
    torch._dynamo.reset()
    gc.collect()
    probe = request.getfixturevalue("probe")
    assert loops.run(name) == bare["result"]
    records = probe.finish()
    assert not records.notices
    timed = timed_steps(records, STEPS)
    assert len(timed) >= STEPS - work.UNTIMED.get(name, 2)
    flops, samples, tokens = map(records.series, ("flops_in_step", "samples", "tokens_in_step"))
    for step in timed:
        true_flops, *true_sizes = bare["steps"][step - 1]
        assert [samples.get(step), tokens.get(step)] == true_sizes
        if name not in UNCOUNTABLE:
            assert flops.get(step) == pytest.approx(bare.get("flops_per_step", true_flops), rel=0.01)
    for key in ("parameters", "total_parameters"):
        assert records.facts.get(key) == bare.get(key)
    if name in UNCOUNTABLE:
        assert UNCOUNTABLE[name] in records.facts["flops_unknown"]
    else:
        assert not records.facts.get("flops_unknown")


def test_a_teacher_is_counted_once_the_scripts_own_profiler_has_ended(probe):
    teacher, student = small_model().eval(), small_model()
    optimizer = torch.optim.SGD(student.parameters(), 0.05)

    def step():
        batch = torch.randn(16, 4)
        with torch.no_grad():
            goal = teacher(batch)
        optimizer.zero_grad()
        (student(batch) - goal).square().mean().backward()
        optimizer.step()

    with torch.profiler.profile() as profile:
        for _ in range(3):
            step()
    for _ in range(3):
        step()
    assert sum(event.count for event in profile.key_averages() if event.key == "aten::addmm") == 3 * 4
    forward, first_layer = 2 * 16 * (4 * 8 + 8 * 3), 2 * 16 * 4 * 8
    assert probe.finish().series("flops_in_step") == dict.fromkeys([4, 5, 6], 4 * forward - first_layer)


def test_a_frozen_model_beside_compiled_code_gives_no_flops(probe):
    teacher = small_model().requires_grad_(False)
    student = torch.compile(small_model(), backend="eager")
    optimizer = torch.optim.SGD(student.parameters(), 0.05)
    for _ in range(3):
        batch = torch.randn(16, 4)
        optimizer.zero_grad()
        (student(batch) - teacher(batch)).square().mean().backward()
        optimizer.step()
    assert "beside compiled code" in probe.finish().facts["flops_unknown"]


def test_evaluations_of_a_frozen_backbone_at_another_size_cost_no_steps(probe):
    backbone, head = small_model().eval(), torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(head.parameters(), 0.05)
    for _ in range(STEPS):
        with torch.no_grad():
            features = backbone(torch.randn(16, 4))
        optimizer.zero_grad()
        head(features).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            head.eval()(backbone(torch.randn(64, 4)))
        head.train()
    records = probe.finish()
    flops = records.series("flops_in_step")
    assert {flops[step] for step in range(3, STEPS + 1)} == {2 * 16 * (4 * 8 + 8 * 3 + 2 * 3)}
    assert not records.series("profiled")


def size(rows, length):
    return InputSize(((rows, length),), rows * length, rows * length**2)


def measured(flops_at, *lengths):
    cost = CostModel()
    for length in lengths:
        cost.add(size(8, length), flops_at(8, length), 0)
    return cost


def transformer(rows, length):
    return Flops(1000 * rows * length, 10 * rows * length**2)


def test_an_exact_rule_is_trusted_only_along_the_axes_that_have_varied():
    cost = measured(transformer, 40, 60)
    assert cost.predict(size(8, 200)) == pytest.approx(transformer(8, 200).total)
    assert not cost.needs_check(size(8, 200))
    assert cost.needs_check(size(8, 2000))
    assert cost.needs_check(size(16, 50))


def test_a_short_batch_is_checked_only_if_it_comes_again():
    cost = measured(transformer, 40)
    assert [cost.needs_check(size(rows, 40)) for rows in (8, 3, 8, 3, 3)] == [False] * 4 + [True]


def test_a_rule_that_is_only_close_needs_more_checks_and_one_that_is_off_gives_nothing():
    assert measured(lambda rows, length: Flops(rows * (length + 2)), 40, 60).needs_check(size(8, 50))
    with pytest.raises(Uncountable):
        measured(lambda rows, length: Flops(rows * (length + 40)), 40, 90).predict(size(8, 50))


def test_a_turn_with_no_products_adds_nothing_to_its_steps_flops(probe):
    model, temperature = torch.nn.Linear(4, 3), torch.zeros(1, requires_grad=True)
    for_model, for_temperature = torch.optim.SGD(model.parameters(), 0.1), torch.optim.SGD([temperature], 0.1)
    for _ in range(8):
        train(model, 1, for_model)
        for_temperature.zero_grad()
        temperature.exp().sum().backward()
        for_temperature.step()
    forward = 2 * 16 * 4 * 3
    assert probe.finish().series("flops_in_step")[6] == 2 * forward
