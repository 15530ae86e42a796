"""Recording a process that gputui did not start. It only reads, so a stop ends nothing but the watching."""

import time
from functools import partial
from pathlib import Path

import psutil

from gputui import events
from gputui.logs import endings
from gputui.protocol.notices import Topic
from gputui.recorder.attached import files, target
from gputui.recorder.attached.cards import CardFinder
from gputui.recorder.attached.losses import LossWatch
from gputui.recorder.census import Census
from gputui.recorder.output_copy import OutputCopy
from gputui.recorder.processes import alive
from gputui.recorder.recorder import Recorder
from gputui.recorder.sources.log import conclude
from gputui.runs.tail import end_of

_LAST_WORDS_S = 0.5
"""After the end, a program such as tee may still be writing what it has been sent."""
_LAST_LOOK_S = 120
_LAST_LOOK_WHEN_STOPPED_S = 5


def record(recorder: Recorder) -> None:
    """Watches until the process ends, or the run is stopped or removed."""
    config, journal = recorder.config, recorder.journal
    process = target.find(config.process) if config.process else None
    if process is None:
        words = "The process had ended before it could be looked at."
        journal.add(events.Notice(t=time.time(), topic=Topic.LOSS_SOURCE, text=words))
        journal.add(events.Exit(t=time.time(), code=0))
        return
    recorder.start_sampling(Census(partial(target.family_of, process)))
    if not files.can_look_into(process.pid) and len(target.family_of(process)) > 1:
        words = "Only its user may see which pages its processes share, so the RAM is that of the largest."
        journal.add(events.Notice(t=time.time(), topic=Topic.PARTLY_SEEN, text=words))
    cards = CardFinder(process, recorder.take)
    named = Path(config.file) if config.file else None
    follow_text = partial(recorder.start_reading, has_backlog=True)
    losses = LossWatch(process, named, config.pattern, recorder.add_logged, follow_text)
    copies: dict[Path, OutputCopy] = {}

    def tick(*, is_last: bool = False) -> None:
        for path in losses.outputs:
            if path not in copies:
                copies[path] = OutputCopy(path, recorder.folder)
            copies[path].catch_up(is_last=is_last)
        recorder.tick()

    while alive([process]) and not recorder.stop.asked and recorder.folder.meta_path.exists():
        tick()
        recorder.signals.take()  # None is passed on, but the recorder's own can stop the watching.
        recorder.watch_for_trouble()
    has_ended = not alive([process])
    cards.close()
    recorder.stop_sampling()
    settled_at = time.monotonic() + _LAST_WORDS_S
    while has_ended and time.monotonic() < settled_at:
        tick()
    losses.finish(tick, _LAST_LOOK_S if has_ended else _LAST_LOOK_WHEN_STOPPED_S)
    recorder.drain()
    tick(is_last=True)
    # An error in the log of a process that lives has not ended it.
    ending = _last_words(process, losses.outputs, config.pattern) if has_ended else endings.LastWords()
    conclude(journal, ending, stopped=not has_ended)


def _last_words(process: psutil.Process, paths: list[Path], pattern: str | None) -> endings.LastWords:
    """The worst that any of its files says. One that has not changed since its start is an earlier job's."""
    found = [
        endings.read(end_of(path, endings.TAIL_BYTES).decode(errors="replace"), pattern)
        for path in paths
        if _changed_at(path) >= process.create_time()
    ]
    return max(
        found,
        key=lambda one: (one.failure is not None, one.was_interrupted, one.unknown_error is not None),
        default=endings.LastWords(),
    )


def _changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0
