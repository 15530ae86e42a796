"""What `auto` keeps, on made-up step times."""

import math
from contextlib import suppress

import pytest
import torch

from gputui.protocol.speedups import SpeedUp
from gputui.speedups.choice import plan, timing
from gputui.speedups.choice.chooser import Chooser
from gputui.speedups.choice.timing import StepTime, step_time
from gputui.speedups.switchboard import Switchboard, WatchedJob
from gputui.torch_tools.own_work import own_work


class Job:
    """Each speed-up that applies multiplies its step of 100 ms by a factor."""

    def __init__(self, named=(), error_ms=0.2, **factors):
        self.factors = {SpeedUp.named(name): factor for name, factor in factors.items()}
        self.facts, self.notices, self.error_ms = {}, [], error_ms
        self.plain_ms, self.lost_s, self.waited_s = 100, 0, 0
        watched = WatchedJob(lambda topic, text: self.notices.append(text), self.take, lambda: 0)
        self.board = Switchboard(map(SpeedUp.named, named), watched, is_auto=not named)
        self.board.applicable |= self.factors.keys()
        self.plan = plan.for_named(self.board) if named else plan.for_auto(self.board)
        next(self.plan)

    def take(self, facts):
        self.facts |= {name: value for name, value in facts._asdict().items() if value is not None}

    def run(self, windows=10):
        for _ in range(windows):
            on = [speedup for speedup in self.factors if self.board.is_on(speedup)]
            self.lost_s += 0 if on else 50 * self.plain_ms * (1 - math.prod(self.factors.values())) / 1000
            for speedup in on:
                self.board.use(speedup)
            try:
                self.waited_s += self.plan.send(
                    StepTime(self.plain_ms * math.prod(map(self.factors.get, on)), self.error_ms, 50)
                )
            except StopIteration:
                break
        return sorted(map(str, self.board.in_use))


@pytest.mark.parametrize(
    ("factors", "kept"),
    [
        ({"replay": 0.3, "no_checkpointing": 0.5}, ["no_checkpointing", "replay"]),
        ({"replay": 1.0, "cache_data": 0.8}, ["cache_data"]),
        ({"replay": 0.9, "workers": 1.3}, ["replay"]),
        ({"replay": 0.5, "channels_last": 0.9}, ["channels_last", "replay"]),
        ({"replay": 0.5, "channels_last": 1.0}, ["replay"]),
        ({"replay": 1.02, "fused_optimizer": 0.999}, []),
    ],
)
def test_it_keeps_what_is_faster_and_reports_the_times(factors, kept):
    job = Job(**factors)
    assert job.run() == kept
    expected_ms = 100 * math.prod(factors[name] for name in kept) if kept else 0
    assert (job.facts["plain_step_ms"], job.facts["sped_up_step_ms"]) == pytest.approx((100, expected_ms))
    assert ("auto kept no speed-up: none made its steps faster." in job.notices) == (not kept)


def test_a_gain_within_the_noise_is_not_kept():
    job = Job(error_ms=8, replay=0.95)
    assert job.run() == []
    assert job.notices[0].endswith("95 ms with it, and 100 without, which is within their noise.")


def test_replay_is_kept_where_it_gains_only_once_channels_last_has_shortened_the_kernels():
    board, time = Job(replay=1, channels_last=1).board, None
    steps = plan.choose(board)
    with suppress(StopIteration):
        while steps.send(time) is not None:
            board.in_use |= board.applicable & board.wanted - board.paused
            gpu_ms = 30 if board.is_on(SpeedUp.CHANNELS_LAST) else 60
            time = StepTime(max(gpu_ms, 1 if board.is_on(SpeedUp.REPLAY) else 40), 0.2, 50)
    assert board.in_use == {"channels_last", "replay"}


def test_what_comes_to_lose_time_is_turned_off_later():
    job = Job(replay=0.5)
    assert job.run() == ["replay"]
    job.factors[SpeedUp.REPLAY] = 1.2
    assert (job.run(), job.facts["sped_up_step_ms"]) == ([], 0)
    assert job.notices == ["replay was turned off at step 1: a step took 120 ms with it, and 100 without."]


def test_attention_is_on_in_the_plain_steps_so_that_cudnns_planning_is_no_part_of_the_gain():
    job = Job(attention=0.5, replay=0.5)
    job.run()
    assert (job.facts["plain_step_ms"], job.facts["sped_up_step_ms"]) == (50, 25)


@pytest.mark.parametrize(("factor", "kept"), [(1.3, []), (1.02, ["bf16"])])
def test_one_that_was_asked_for_by_name_is_turned_off_only_if_it_clearly_loses(factor, kept):
    job = Job(named=["bf16"], bf16=factor)
    assert (job.run(), job.board.paused, "plain_step_ms" in job.facts) == (kept, set(), False)


def test_a_checkpoint_is_left_out_of_a_step_time_and_a_loaders_bursts_are_not():
    assert step_time([10] * 99 + [5_000]).mean_ms == 10
    assert step_time(([1] * 7 + [73]) * 4).mean_ms == 10


@pytest.mark.parametrize("windows", [1, 6], ids=["at_the_start", "later"])
def test_a_job_that_gets_faster_by_itself_is_no_gain(windows):
    job = Job(replay=0.5)
    job.run(windows)
    job.plain_ms = 20
    job.run()
    assert (job.facts["plain_step_ms"], job.facts["sped_up_step_ms"]) == (20, 10)


@pytest.mark.parametrize("factor", [0.1, 0.45, 0.8])
@pytest.mark.parametrize("length", [1, 2, 3, 5])
@pytest.mark.parametrize("start", range(1, 14))
def test_a_slow_moment_leaves_the_speed_up_on_and_its_gain_right(start, length, factor):
    job = Job(replay=factor)
    job.run(start)
    job.plain_ms = 300
    job.run(length)
    job.plain_ms = 100
    assert job.run(30) == ["replay"]
    assert (job.facts["plain_step_ms"], job.facts["sped_up_step_ms"]) == pytest.approx((100, 100 * factor))


def test_plain_steps_take_a_small_share_of_a_job_whose_speed_keeps_changing():
    job = Job(replay=0.1)
    for turn in range(200):
        job.plain_ms = (100, 200)[turn % 2]
        job.run(5)
    assert job.lost_s < 0.03 * job.waited_s


@pytest.mark.parametrize(("earlier_ms", "seconds"), [(1, 1), (9, 3.4)])
def test_uneven_steps_are_timed_briefly_if_they_are_far_slower(monkeypatch, earlier_ms, seconds):
    clock = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    window = timing.TimingWindow(torch.device("cpu"), StepTime(earlier_ms, 0, 50))
    for step_ms in [7, 13] * 500:
        clock[0] += step_ms / 1000
        if result := window.step_ended(is_untimed=False):
            break
    assert (result.mean_ms, clock[0]) == (pytest.approx(10, abs=0.1), pytest.approx(seconds, abs=0.1))


@pytest.mark.parametrize(("every", "pause_s", "step_ms"), [(20, 2, 20), (2, 0.02, 30), (10, 0.2, 40)])
def test_evaluations_are_left_out_unless_they_are_a_part_of_the_steps(monkeypatch, every, pause_s, step_ms):
    clock, times, board = [0.0], [], Job().board
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(own_work, "times_plain_steps", False)  # The chooser sets it, and this puts it back.
    chooser = Chooser(board, times_the_job=True)

    def timing_on(board):
        while True:
            times.append((yield 0))

    chooser.plan_for = timing_on
    for step in range(1, 2000):
        if step % every == 0:
            chooser.evaluation_begins()
            clock[0] += pause_s
        clock[0] += (0.015, 0.025)[step % 2]
        chooser.step_ended(torch.device("cpu"))
    later_ms = [time.mean_ms for time in times[1:]]  # The first evaluation does not show how often they come.
    assert later_ms and later_ms == pytest.approx([step_ms] * len(later_ms), rel=0.1)
