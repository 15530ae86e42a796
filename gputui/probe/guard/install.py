"""Redirecting a trial's files and trackers, as its Python starts. It needs only the standard library."""

from __future__ import annotations

import mmap
import os
import sys

from gputui.probe.guard import caches, libraries, mappings, python_files, trackers
from gputui.probe.guard.overlay import Overlay, is_within
from gputui.probe.startup.sitecustomize import AfterImport
from gputui.protocol import variables
from gputui.protocol.trials import TrialFolder, TrialOptions


def install() -> None:
    orders, scratch = (
        TrialOptions.decoded(os.environ[variables.TRIAL]),
        os.path.dirname(os.environ[variables.PIPE]),
    )
    folder, own = TrialFolder(scratch), [os.path.realpath(scratch), os.path.realpath(orders.folder)]

    def is_shared(name: str) -> bool:
        return is_within(name, own) or caches.is_a_librarys_write(name, orders.caches)

    def is_copied_on_write(name: str) -> bool:
        return orders.is_confined and not is_within(name, orders.caches.values())

    overlay = Overlay(folder.overlay, is_shared, is_copied_on_write)
    caches.keep_compilers_in(orders.caches)
    python_files.redirect(overlay)
    if orders.is_confined:
        vars(mmap)["mmap"] = mappings.SparingMapping
    hooks = {**libraries.hooks(overlay), **trackers.hooks(folder.mlflow)}
    for name in [name for name in hooks if name in sys.modules]:
        hooks.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, AfterImport(hooks))
