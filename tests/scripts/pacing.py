"""Ways for a test's script to be independent of how fast the machine is."""

import glob
import json
import os
import time

_sleep = time.sleep


def script_the_clock():
    """From now on time passes only in time.sleep, which returns at once. The probe reads this clock too."""
    slept_s, counter, unix_time = 0.0, time.perf_counter(), time.time()

    def sleep(seconds):
        nonlocal slept_s
        slept_s += seconds

    time.sleep = sleep
    time.perf_counter = lambda: counter + slept_s
    time.time = lambda: unix_time + slept_s


def recorded(kind):
    """The records of one type that the newest run has on disk."""
    files = glob.glob(os.path.join(os.environ["GPUTUI_HOME"], "runs", "*", "events.*.jsonl"))
    with open(max(files, key=os.path.getmtime)) as file:
        records = [json.loads(line) for line in file if line.endswith("\n")]
    return [record for record in records if record["type"] == kind]


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        _sleep(0.02)


def wait_until_recorded(step, rank=0):
    wait_until(lambda: any(step in one["step"] and one.get("rank", 0) == rank for one in recorded("steps")))


def wait_for_a_new(kind):
    count = len(recorded(kind))
    wait_until(lambda: len(recorded(kind)) > count)


def wait_for_file(name):
    wait_until(lambda: os.path.exists(name))
