"""Stand-ins for the pipe, a GPU and the host's clock, to test the probe's parts by themselves."""

from collections import defaultdict
from types import SimpleNamespace

from gputui.protocol.series import StepSeries

FAKE_GPU = SimpleNamespace(type="fake")


class FakeSender:
    profile_request = None
    sends_steps = True

    def __init__(self):
        self.rows = defaultdict(dict)
        self.channels = None

    def row(self, step, values):
        self.rows[step].update(values)

    def step_ended(self, end):
        self.row(end[0], {"time": end[1]})

    def columns(self, first, series):
        for step, values in enumerate(zip(*series.values(), strict=True), first):
            self.row(step, {name: v for name, v in zip(series, values, strict=True) if v is not None})

    def facts(self, facts):
        self.channels = facts.channels

    def column(self, name):
        return {step: row[name] for step, row in self.rows.items() if name in row}


class FakeTime:
    """Takes the place of the `time` module. It moves only when something sleeps."""

    def __init__(self):
        self.seconds = 1000.0

    def time(self):
        return self.seconds

    perf_counter = monotonic = time

    def sleep(self, seconds):
        self.seconds += seconds


class FakeDevice:
    """A queue of work that runs only when the test says so. Reading a result too early is an error."""

    def __init__(self):
        self.waits = 0
        """How often the host has waited for it."""
        self.copies = 0
        self._queue = []
        self._now_ms = 0.0

    def work(self, ms):
        self._queue.append(lambda: setattr(self, "_now_ms", self._now_ms + ms))

    def scalar(self, value):
        """A tensor that a queued kernel will fill."""
        tensor = SimpleNamespace(value=None)
        self._queue.append(lambda: setattr(tensor, "value", value))
        return tensor

    def run(self, until=None):
        """Does all the queued work, or that up to an event."""
        while self._queue and not (until and until.query()):
            self._queue.pop(0)()

    def record_event(self):
        event = _FakeEvent(self)
        self._queue.append(lambda: setattr(event, "at_ms", self._now_ms))
        return event

    def start_copy(self, scalars):
        self.copies += 1
        on_host = []
        self._queue.append(lambda: on_host.extend(tensor.value for tensor in scalars))

        def tolist():
            assert on_host, "the copy was read before it had run"
            return on_host

        return SimpleNamespace(tolist=tolist)

    def reuse(self, events):
        for event in events:
            event.at_ms = None

    def new_cards(self):
        return None

    def memory(self):
        return {StepSeries.PEAK_MEM_GB: 1.5}


class _FakeEvent:
    def __init__(self, device):
        self._device = device
        self.at_ms = None

    def query(self):
        return self.at_ms is not None

    def synchronize(self):
        self._device.waits += 1
        self._device.run(until=self)

    def elapsed_time(self, end):
        assert self.query() and end.query(), "an event was read before the device had reached it"
        return end.at_ms - self.at_ms
