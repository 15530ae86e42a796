"""Loads the observers, passes each event on to those that subscribe to it, and drops any that fails."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from gputui.probe.core.observer import NEVER, Events, Observer, ObserverContext, StepEvents
from gputui.probe.core.recording import Recording
from gputui.probe.core.script import Script
from gputui.probe.core.script.early_steps import EarlySteps
from gputui.probe.core.steps.deferred import DeferredReads
from gputui.protocol.failures import one_line, reraise_if_the_scripts
from gputui.protocol.notices import Topic
from gputui.torch_tools.patching import AnyFunction, Patches

_STEP_EVENTS = {name for name in dir(StepEvents) if not name.startswith("_")}
_EVENTS = {name for name in dir(Events) if not name.startswith("_")}


class Feature(NamedTuple):
    """A row of the table of observers."""

    observer: str
    """Its class, as "module:name". It is imported by itself, so that it can fail by itself."""
    what: str
    """The start of the notice if it fails, as in "Counting FLOPs"."""
    topic: Topic = Topic.OBSERVER_OFF
    """That of the notice. If the verdict rests on the observer, it is one that bars a PASS."""


class Dispatcher:
    def __init__(self, recording: Recording, script: Script) -> None:
        self.announce = Events()
        """Each of its methods calls the same method of every observer that has overridden it."""
        self.wants_every_backward = False
        self.reads = DeferredReads()
        self._recording, self._script = recording, script
        self._patches: dict[Feature, Patches] = {}
        """Those of each observer that is running, or is being made."""
        self._observers: dict[Feature, Observer] = {}
        self._step_watchers: dict[Feature, Observer] = {}
        self._handlers: dict[str, dict[Feature, AnyFunction]] = {event: {} for event in _EVENTS}
        self._per_training: list[Feature] = []
        """The observers that are made anew for each training, unless they have failed."""
        self._failures: list[tuple[Topic, str]] = []

    def load(self, feature: Feature, *arguments: object) -> None:
        """The observer's class is given its context, and then `arguments`."""
        patches = self._patches[feature] = Patches(partial(self._guard, feature))
        context = ObserverContext(
            self._recording, self._script, patches, self.reads, partial(self._drop, feature)
        )
        try:
            observer = pkgutil.resolve_name(feature.observer)(context, *arguments)
        except Exception as error:
            self._drop(feature, error)
            return
        if feature in self._patches:  # One of its hooks may have failed already.
            self._observers[feature] = observer
            if observer.is_per_training and feature not in self._per_training:
                self._per_training.append(feature)
            for event in _events_of(observer):
                self._handlers[event][feature] = getattr(observer, event)
                self._connect(event)
                if event in _STEP_EVENTS:
                    self._step_watchers[feature] = observer

    def next_needed_step(self) -> int:
        needed = NEVER
        for feature, observer in list(self._step_watchers.items()):
            try:
                needed = min(needed, observer.next_needed_step())
            except Exception as error:
                self._drop(feature, error)
        return needed

    def want_only_losses(self) -> None:
        self._script.only_losses = True
        self._script.early_steps.turn_off()
        self.announce.only_losses_wanted()

    def send_failures(self) -> None:
        """They wait for the training to start, so that a launcher that imports torch stays quiet."""
        for topic, text in self._failures:
            self._recording.notice(topic, text)

    def restart(self) -> None:
        """Replaces the observers that last for one training."""
        script = self._script
        self.reads.abandon()
        if script.several_threads:  # The next training may have only one.
            script.several_threads = script.only_losses = False
            script.thread = None
        if not script.only_losses:
            script.early_steps = EarlySteps(script.optimizers)
        for feature in list(self._per_training):
            if feature in self._observers or not script.only_losses:
                self._drop(feature, None)
                self.load(feature)

    def drop_all(self) -> None:
        self._per_training = []
        for feature in list(self._observers):
            self._drop(feature, None)

    def _connect(self, event: str) -> None:
        setattr(self.announce, event, partial(self._call_each, list(self._handlers[event].items())))
        self.wants_every_backward = bool(self._handlers["backward_called"])

    def _call_each(self, handlers: list[tuple[Feature, AnyFunction]], *arguments: object) -> None:
        for feature, handler in handlers:
            try:
                handler(*arguments)
            except Exception as error:
                self._drop(feature, error)

    def _guard(self, feature: Feature, function: Callable[..., Any], *arguments: object) -> Any:
        """For an observer's own hooks, and for what it has asked to be called with later."""
        if self._recording.off or feature not in self._patches:
            return None
        with self._recording.lock:
            try:
                return function(*arguments)
            except Exception as error:
                self._drop(feature, error)
                return None

    def _drop(self, feature: Feature, error: Exception | None) -> None:
        if error is not None:
            reraise_if_the_scripts(error)
        if feature not in self._patches:
            return
        self._patches.pop(feature).undo()
        if observer := self._observers.pop(feature, None):
            for event in _events_of(observer):
                self._handlers[event].pop(feature)
                self._connect(event)
            self._step_watchers.pop(feature, None)
            observer.ignore_module_calls()
            with suppress(Exception):  # It may be in any state.
                observer.stop()
        if error is not None:
            self._per_training = [other for other in self._per_training if other != feature]
            failure = feature.topic, f"{feature.what} stopped, and training went on: {one_line(error)}."
            self._failures.append(failure)
            if self._recording.account:
                self._recording.guard(self._recording.notice, *failure)


def _events_of(observer: Observer) -> set[str]:
    """Those whose methods it overrides."""
    return {name for name in _EVENTS if getattr(type(observer), name) is not getattr(Events, name)}
