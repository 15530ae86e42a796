"""Sampling the GPUs and the host, each on its own thread, as an NVML call can block for good."""

import os
import threading
import time
from collections.abc import Callable

from gputui import events
from gputui.hardware.gpus import find_gpus
from gputui.protocol import resources
from gputui.recorder.journal import Journal
from gputui.recorder.sampling.host_usage import HostUsage, ProcessLister
from gputui.recorder.sampling.missing_probe import MissingProbeDetector

_FASTEST_S = 0.105
_IDLE_S = 0.5
_SETTLED_S = 2.0
_SLOWEST_S = 5.0


class Sampler:
    def __init__(
        self, journal: Journal, node: int, process_lister: ProcessLister, *, health: bool, expects_probe: bool
    ) -> None:
        self._process_lister = process_lister
        self._missing_probe = MissingProbeDetector() if expects_probe else None
        self._health = health
        self._journal = journal
        self._node = node
        self._uuids: set[str] = set()
        self._training_since: float | None = None
        self._closed = False
        self._usage = HostUsage(resources.cores())
        self._changed = threading.Condition()
        self._add_host()
        for target in (self._sample_gpus, self._sample_host):
            threading.Thread(target=target, daemon=True).start()

    def follow(self, uuid: str) -> None:
        """Narrows the sampling to the cards that ranks have taken."""
        self._uuids.add(uuid)

    def training_started(self) -> None:
        if self._training_since is None:
            with self._changed:
                self._training_since = time.monotonic()
                self._changed.notify_all()

    def close(self) -> None:
        self._closed = True

    def _add(self, record: events.NodeRecord) -> None:
        record.node = self._node
        if not self._closed:
            self._journal.add(record)

    def _add_host(
        self, driver: str | None = None, nvml_problem: str | None = "NVML has not answered"
    ) -> None:
        self._add(
            events.Host(
                t=time.time(),
                name=os.uname().nodename,
                cores=resources.cores(),
                ram_bytes=resources.ram_bytes(),
                driver=driver,
                nvml_problem=nvml_problem,
            )
        )

    def _sample_gpus(self) -> None:
        gpus = find_gpus()
        self._add_host(gpus.driver, gpus.problem)
        for card in gpus.cards:
            self._add(card.info)

        def sample() -> None:
            for card in [card for card in gpus.cards if card.info.uuid in self._uuids] or gpus.cards:
                self._add(card.sample(health=self._health, own_pids=self._usage.pids))

        if gpus.cards:
            self._repeat(sample, _FASTEST_S)

    def _sample_host(self) -> None:
        def sample() -> None:
            processes = self._process_lister.take()
            if reading := self._usage.read(processes):
                self._add(reading)
            if self._missing_probe and (notice := self._missing_probe.poll(processes)) and not self._closed:
                self._journal.add(notice)

        self._repeat(sample, 0.25)

    def _repeat(self, sample: Callable[[], None], fastest_s: float) -> None:
        """Samples until closed.

        Often at the start of training, since some runs last a second, then less often.
        """
        while not self._closed:
            sample()
            with self._changed:
                since = self._training_since
                self._changed.wait(_IDLE_S if since is None else max(_interval_s(since), fastest_s))


def _interval_s(since: float) -> float:
    """The time between samples. It grows for two minutes, and again after two hours."""
    age_s = time.monotonic() - since
    return min(age_s / 60, max(_SETTLED_S, age_s / 3600), _SLOWEST_S)
