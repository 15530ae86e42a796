"""The step tracker: from backward passes and updates to steps."""

import math

import pytest

from gputui.probe.core.steps.clock import StepClock
from gputui.probe.core.steps.tracker import StepTracker
from support.fakes import FAKE_GPU

CRITIC, GENERATOR = 101, 102


@pytest.fixture
def tracker(sender, host_time):
    return StepTracker(sender, StepClock(sender, None), lead_in_ms=0)


def update(tracker, *losses, optimizer=CRITIC, alone=True):
    """An update after a backward pass for each loss."""
    if not alone:
        tracker.begin_update(optimizer)
    tracker.end_update(optimizer, list(losses), alone)


def test_a_step_is_the_sum_of_the_passes_before_its_update(tracker, sender):
    update(tracker, 1.0)
    update(tracker, 0.25, 0.5)
    assert sender.column("loss") == {1: 1, 2: 0.75}
    assert sender.column("loss_1") == {}


def test_the_first_step_includes_its_lead_in(sender, host_time):
    tracker = StepTracker(sender, StepClock(sender, None), lead_in_ms=40)
    for _ in range(2):
        host_time.sleep(0.01)
        update(tracker, 1.0)
    assert sender.column("step_ms") == {1: 50, 2: 10}


def test_the_first_two_steps_and_a_new_optimizers_first_are_warm_up(tracker, sender):
    for optimizer in (CRITIC, CRITIC, CRITIC, GENERATOR, GENERATOR):
        update(tracker, 1.0, optimizer=optimizer)
    assert list(sender.column("warmup")) == [1, 2, 4]
    assert sender.channels is None


def test_optimizers_that_take_turns_make_one_step_a_round(tracker, sender, host_time):
    for _ in range(3):
        host_time.sleep(0.01)
        update(tracker, 1.0, 2.0, optimizer=CRITIC, alone=False)
        host_time.sleep(0.02)
        update(tracker, 4.0, optimizer=GENERATOR, alone=False)
    assert sender.channels == {"loss_1": 1, "loss_2": 1}
    for name, value in (("loss", 7), ("loss_1", 3), ("loss_2", 4), ("step_ms", 30)):
        assert sender.column(name) == {1: value, 2: value, 3: value}


def test_the_first_round_ends_only_when_an_optimizer_comes_again(tracker, sender):
    update(tracker, 1.0, optimizer=CRITIC, alone=False)
    update(tracker, 2.0, optimizer=GENERATOR, alone=False)
    assert not tracker.has_stepped
    update(tracker, 5.0, optimizer=CRITIC, alone=False)
    assert sender.column("loss") == {1: 3}
    tracker.finish([], patience_s=0)
    assert sender.column("loss") == {1: 3, 2: 5}


def test_no_phase_is_timed_while_it_is_unknown_whether_the_step_has_ended(tracker):
    tracker.times_phases = True
    update(tracker, 1.0, alone=False)
    assert not tracker.times_phases


def test_an_optimizer_that_is_left_alone_has_no_channel_any_more(tracker, sender):
    update(tracker, 1.0, optimizer=CRITIC)
    update(tracker, 2.0, optimizer=GENERATOR, alone=False)
    tracker.begin_update(GENERATOR)
    update(tracker, 3.0, optimizer=GENERATOR)
    assert (sender.column("loss"), sender.column("loss_2")) == ({1: 1, 2: 2, 3: 3}, {2: 2})


def test_a_second_optimizer_that_is_never_used_adds_no_channel(tracker, sender):
    for loss in (3.0, 2.0, 1.0):
        update(tracker, loss, alone=False)
    assert (sender.column("loss"), sender.column("loss_1")) == ({1: 3, 2: 2, 3: 1}, {})


def test_a_loss_whose_update_never_came_is_kept_but_is_no_step(tracker, sender):
    update(tracker, 1.0)
    tracker.finish([math.inf], patience_s=0)
    assert (sender.column("loss"), sender.column("unfinished_loss")) == ({1: 1}, {1: math.inf})


@pytest.mark.parametrize(("step_s", "least", "most"), [(0.001, 0, 8), (0.02, 20, 65), (0.05, 2000, 2000)])
def test_short_steps_get_their_phases_timed_on_a_sample(tracker, host_time, step_s, least, most):
    timed = []
    for _ in range(2030):
        host_time.sleep(step_s)
        update(tracker, 1.0)
        timed.append(tracker.times_phases)
    assert all(timed[:30])
    assert least <= timed[30:].count(True) <= most


def test_on_a_device_it_copies_rarely_never_waits_and_loses_no_step(sender, gpu, host_time):
    tracker = StepTracker(sender, StepClock(sender, FAKE_GPU), lead_in_ms=0)
    for step in range(1, 1001):
        host_time.sleep(0.001)
        update(tracker, gpu.scalar(float(step)))
        if step % 7 == 0:
            gpu.run()
    assert gpu.copies == 30 + 3
    host_time.sleep = lambda seconds: gpu.run()
    tracker.finish([], patience_s=1)
    assert (sender.column("loss"), gpu.waits) == ({step: step for step in range(1, 1001)}, 0)


def test_a_device_that_is_stuck_holds_up_the_end_only_so_long(sender, gpu, host_time):
    tracker = StepTracker(sender, StepClock(sender, FAKE_GPU), lead_in_ms=0)
    update(tracker, gpu.scalar(1.0))
    tracker.clock.close = lambda: pytest.fail("a profiler would wait for the device for ever")
    assert not tracker.finish([], patience_s=2)
    assert host_time.seconds == pytest.approx(1002, abs=0.01)
    assert sender.rows == {1: {"time": 1000}}
