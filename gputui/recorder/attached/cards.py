"""Finds the GPUs that an attached process and its descendants are on."""

import threading
import time
from collections.abc import Callable

import psutil

from gputui import events
from gputui.hardware.gpus import find_gpus
from gputui.hardware.jobs import JobFinder
from gputui.protocol.facts import Facts
from gputui.protocol.notices import Topic
from gputui.recorder.attached.target import family_of

_UNTIL_FOUND_S = 1.0
_FOR_MORE_S = 10.0
_UNKNOWN = (
    "NVML lists processes under ids that mean nothing here, as in a container, "
    "so it is not known which card this one is on, if any."
)


class CardFinder:
    """It works on a thread, as an NVML call can block for good."""

    def __init__(self, process: psutil.Process, take: Callable[[events.Record], None]) -> None:
        self._process, self._take = process, take
        self._closed = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        cards = {card.info.index: card for card in find_gpus().cards}
        finder = JobFinder(list(cards.values()))
        used: list[int] = []
        has_warned = False
        while cards:
            pids, jobs = {process.pid for process in family_of(self._process)}, finder.jobs()
            if self._closed.is_set():
                return
            own = [job for job in jobs if job.owner and job.owner.pid in pids]
            # The fullest first: a rank often has a small context on card 0 too.
            own.sort(key=lambda job: -(job.used_bytes or 0))
            if new := [job.gpu for job in own if job.gpu is not None and job.gpu not in used]:
                used = list(dict.fromkeys(used + new))
                self._report([cards[index].info for index in used])
            elif not (used or has_warned) and (own or any(job.owner is None for job in jobs)):
                has_warned = True
                self._take(events.notice(Topic.UNKNOWN_CARD, _UNKNOWN))
            self._closed.wait(_FOR_MORE_S if used else _UNTIL_FOUND_S)

    def _report(self, cards: list[events.Gpu]) -> None:
        first, *others = cards
        now = time.time()
        self._take(
            events.Device(
                t=now, kind="cuda", name=first.name, uuid=first.uuid, memory_bytes=first.memory_bytes
            )
        )
        if others:
            facts = Facts(other_cards=[card.uuid for card in others])
            self._take(events.FactsRecord(t=now, **facts.known()))  # type: ignore[arg-type]
