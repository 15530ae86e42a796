"""Each observer loads and fails alone, and only the one that the verdict rests on can bar a PASS."""

import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader

from gputui.probe.core.dispatcher import Feature
from gputui.probe.core.observer import NEVER, Observer
from gputui.probe.observers.table import OBSERVERS
from gputui.protocol.notices import why_no_pass
from gputui.protocol.series import StepSeries
from gputui.speedups.applier import Applier, WatchedJob
from support.in_process import small_model, train


@pytest.fixture
def load(probe, monkeypatch):
    def load(observer_class):
        monkeypatch.setitem(sys.modules, "under_test", observer_class)
        monkeypatch.setattr(observer_class, "itself", observer_class, raising=False)
        probe.loop.observers.load(Feature("under_test:itself", "The test's observer"))

    return load


class FailsToLoad(Observer):
    def __init__(self, context):
        super().__init__(context)
        self.patches.listen(torch, "randn", before=lambda call: pytest.fail("its hook has stayed"))
        raise KeyError("broken")


class FailsInAnEvent(Observer):
    def update_ended(self, optimizer, skipped):
        raise KeyError("broken")


class FailsInItsOwnHook(Observer):
    def __init__(self, context):
        super().__init__(context)
        self.patches.listen(torch, "randn", after=lambda call: {}["broken"])


class FailsOnAValue(Observer):
    def pass_starts(self, backward):
        self.read_later({0: backward.outputs[0].detach()}, lambda numbers: numbers["broken"])


class FailsInAModulesCall(Observer):
    def optimizer_made(self, optimizer):
        self.watch_module_calls()

    def module_called(self, module, frame):
        raise KeyError("broken")


class FailsToSayWhatItNeeds(Observer):
    def turn_ended(self, turn):
        pass

    def next_needed_step(self):
        raise KeyError("broken")

    def stop(self):
        raise ValueError("this too")


@pytest.mark.parametrize(
    "observer",
    [
        FailsToLoad,
        FailsInAnEvent,
        FailsInItsOwnHook,
        FailsOnAValue,
        FailsInAModulesCall,
        FailsToSayWhatItNeeds,
    ],
)
def test_an_observer_that_fails_gives_one_notice_and_all_else_goes_on(probe, load, observer):
    load(observer)
    losses = train(steps=60)
    records = probe.finish()
    ((topic, text),) = records.notices
    assert text == "The test's observer stopped, and training went on: KeyError: 'broken'."
    assert why_no_pass(topic) is None
    assert records.series("loss") == pytest.approx(losses)
    assert records.series("flops_in_step")
    assert records.of_type("learning")[-1]["changed"]


@pytest.mark.parametrize("feature", OBSERVERS, ids=lambda feature: feature.observer.partition(":")[2])
def test_each_real_observer_can_be_missing(request, monkeypatch, feature):
    monkeypatch.delattr(feature.observer.replace(":", "."))
    probe = request.getfixturevalue("probe")
    losses = train()
    records = probe.finish()
    ((topic, text),) = records.notices
    assert text.startswith(feature.what)
    assert bool(why_no_pass(topic)) == feature.observer.endswith(":WeightWatch")
    assert records.series("loss") == pytest.approx(losses)
    assert (records.account["complete"], records.account["updates"]) == (True, 6)


def test_a_process_that_never_trains_says_nothing_of_a_failed_observer(probe, load):
    load(FailsToLoad)
    assert probe.finish().all == []


@pytest.mark.parametrize(("needed", "expected"), [(None, set(range(1, 301))), (200, {200}), (NEVER, set())])
def test_an_observer_gets_the_steps_that_it_needs_and_the_fast_path_takes_the_rest(
    probe, load, needed, expected
):
    seen = set()

    class Counts(Observer):
        def pass_starts(self, backward):
            seen.add(self.step)

    if needed:
        Counts.next_needed_step = lambda self: needed if self.step <= needed else NEVER
    load(Counts)
    train(steps=300)
    assert seen >= expected | set(range(1, 31))
    assert len(seen) == 300 if needed is None else len(seen) < 300


def test_the_events_of_a_step_come_in_the_documented_order(probe, load):
    events = []

    class Notes(Observer):
        pass

    order = ["optimizer_made", "loader_started", "batch_fetched", "backward_called", "early_steps_begin"]
    order += ["pass_starts", "early_pass_starts", "update_starts", "update_ended", "early_update_ended"]
    order += ["turn_ends", "turn_ended", "loader_ended", "switched_to_eval", "training_ended"]
    for name in order:
        setattr(Notes, name, lambda self, *arguments, name=name: events.append(name))
    load(Notes)
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in DataLoader(torch.randn(2, 4), batch_size=2):
        model(batch).sum().backward()
        optimizer.step()
    model.eval()
    probe.finish()
    assert events == order


def test_the_loader_is_wrapped_once_however_many_listen(probe):
    applier = Applier([], WatchedJob(print, print, lambda: 0))
    applier.install()
    try:
        assert not hasattr(DataLoader.__iter__.__wrapped__, "__wrapped__")
    finally:
        applier.patches.undo()
    probe.finish()
    assert not hasattr(DataLoader.__iter__, "__wrapped__")


def test_a_recorded_tensor_lands_in_its_own_step_on_either_path(probe, load):
    class Records(Observer):
        def backward_called(self):
            if self.step % 50 == 0:
                self.record(StepSeries.GRAD_NORM, torch.tensor(self.step))

    load(Records)
    train(steps=160)
    assert probe.finish().series("grad_norm") == {50: 50, 100: 100, 150: 150}


def test_the_inspections_come_back_for_a_training_that_follows_one_with_threads(probe):
    train()
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert probe.loop.script.only_losses
    probe.recording.settle()
    model = small_model()
    train(model, optimizer=torch.optim.SGD(model[0].parameters(), 0.1))
    assert "not_in_optimizer" in probe.finish().mistakes
