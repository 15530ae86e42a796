"""The step clock, on a device that runs only when the test lets it."""

import math

import pytest

from gputui.probe.core.steps.clock import StepClock
from gputui.protocol.series import Phase, StepSeries
from support.fakes import FAKE_GPU

LOSS, STEP_MS = StepSeries.LOSS, StepSeries.STEP_MS


@pytest.fixture
def clock(sender, gpu, host_time):
    return StepClock(sender, FAKE_GPU, also_finite=[StepSeries.GRAD_NORM])


def queue_step(clock, gpu, loss, ms=10):
    gpu.work(ms)
    clock.end_step({}, [(LOSS, gpu.scalar(loss))])


def test_only_the_end_time_is_sent_until_the_device_has_caught_up(clock, sender, gpu):
    queue_step(clock, gpu, 0.5)
    clock.start_copy()
    assert not clock.send_arrived()
    assert sender.rows == {1: {"time": 1000}}
    gpu.run()
    assert clock.send_arrived()
    assert sender.rows == {1: {"time": 1000, "loss": 0.5, "step_ms": 10, "peak_mem_gb": 1.5}}
    assert gpu.waits == 0


def test_times_are_the_devices_and_phases_add_up_to_the_step(clock, sender, gpu, host_time):
    for phase, ms in ((Phase.DATA, 1), (Phase.FORWARD, 2), (Phase.BACKWARD, 4), (Phase.FORWARD, 8)):
        gpu.work(ms)
        host_time.sleep(100)
        clock.mark(phase)
    clock.end_step({}, [])
    clock.start_copy()
    gpu.run()
    clock.send_arrived()
    times = {name: ms for name, ms in sender.rows[1].items() if name.endswith("_ms")}
    assert times == {"data_ms": 1, "forward_ms": 10, "backward_ms": 4, "step_ms": 15}


def test_one_copy_carries_many_steps_and_each_gets_its_own_values(clock, sender, gpu):
    queue_step(clock, gpu, 3.0, ms=10)
    gpu.work(20)
    clock.end_step({}, [(LOSS, gpu.scalar(1.0)), (StepSeries.LR, 0.1), (LOSS, gpu.scalar(0.5))])
    clock.annotate(2, [("accuracy", gpu.scalar(0.9))])
    queue_step(clock, gpu, 1.0, ms=30)
    clock.start_copy()
    gpu.run()
    clock.send_arrived()
    assert (sender.column(LOSS), sender.column(STEP_MS)) == ({1: 3, 2: 1.5, 3: 1}, {1: 10, 2: 20, 3: 30})
    assert (sender.column("lr"), sender.column("accuracy"), gpu.copies) == ({2: 0.1}, {2: 0.9}, 1)


def test_what_has_arrived_is_sent_while_later_copies_are_on_their_way(clock, sender, gpu):
    queue_step(clock, gpu, 2.0)
    clock.start_copy()
    gpu.run()
    queue_step(clock, gpu, 1.0)
    clock.start_copy()
    assert not clock.send_arrived()
    assert (sender.column(LOSS), gpu.waits) == ({1: 2}, 0)


@pytest.mark.parametrize("max_ahead", [0, 1, 3])
def test_it_waits_only_until_so_many_copies_are_ahead(clock, sender, gpu, max_ahead):
    for _ in range(3):
        queue_step(clock, gpu, 1.0)
        clock.start_copy()
    assert clock.send_arrived(max_ahead) == (max_ahead == 0)
    assert len(sender.column(LOSS)) == gpu.waits == 3 - max_ahead


def test_restart_leaves_out_what_came_before(clock, sender, gpu):
    gpu.work(500)
    clock.restart()
    queue_step(clock, gpu, 1.0, ms=7)
    clock.start_copy()
    clock.send_arrived(max_ahead=0)
    assert sender.column(STEP_MS) == {1: 7}


@pytest.mark.parametrize(
    ("name", "counts"),
    [("loss", True), ("aux_loss", True), ("grad_norm", True), ("best_loss", False), ("f1", False)],
)
def test_a_nan_is_noticed_when_it_arrives_if_it_would_fail_the_run(clock, sender, gpu, name, counts):
    clock.end_step({}, [(name, gpu.scalar(math.nan))])
    clock.start_copy()
    assert not clock.saw_non_finite
    clock.send_arrived(max_ahead=0)
    assert clock.saw_non_finite == counts
    assert math.isnan(sender.rows[1][name])


def test_on_a_cpu_a_step_is_sent_at_once_and_numbered_after_earlier_ones(sender, host_time):
    clock = StepClock(sender, None, steps=40)
    host_time.sleep(0.25)
    clock.end_step({STEP_MS: 100}, [(LOSS, 0.5)])
    assert sender.rows == {41: {"step_ms": 350, "time": 1000.25, "loss": 0.5}}
