"""The profilers' schedule and their division of a step."""

from types import SimpleNamespace

import pytest

from gputui.probe.observers.profiling.schedule import shrunk


@pytest.mark.parametrize(
    ("steps", "wait", "warmup", "expected"),
    [
        (3, 1, 2, (1, 1, 1)),
        (5, 5, 5, (2, 2, 1)),
        (1, 5, 1, (0, 0, 1)),
        (8, 5, 1, (5, 1, 2)),
        (99, 5, 1, (5, 1, 3)),
    ],
)
def test_the_schedule_shrinks_to_fit(steps, wait, warmup, expected):
    assert shrunk(steps, wait, warmup, 3) == expected


def kernel(name, start, end):
    times = SimpleNamespace(start=start, end=end)
    return SimpleNamespace(name=name, device_type="gpu", is_user_annotation=False, time_range=times)


def test_no_moment_of_a_step_counts_twice():
    from gputui.probe.observers.profiling import timeline  # It imports torch.

    kernels = [kernel("gemm", 0, 40), kernel("relu", 30, 50), kernel("ncclAllReduce", 45, 70)]
    kernels.append(kernel("Memcpy HtoD", 60, 80))
    expected = {"computation": 50, "communication": 20, "copies": 10, "idle": 20}
    assert timeline.split(kernels, 100, on_cpu=False) == expected
