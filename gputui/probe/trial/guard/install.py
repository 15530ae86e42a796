"""Redirecting a trial's files and trackers, as its Python starts. It needs only the standard library."""

from __future__ import annotations

import mmap
import os

from gputui.after_import import after_import
from gputui.probe.trial.guard import caches, libraries, mappings, python_files, trackers
from gputui.probe.trial.guard.overlay import Overlay, is_within
from gputui.protocol import variables
from gputui.protocol.trials import TrialFolder, TrialOptions


def install() -> None:
    options = TrialOptions.decoded(os.environ[variables.TRIAL])
    scratch = os.path.dirname(os.environ[variables.PIPE])
    folder, own = TrialFolder(scratch), [os.path.realpath(scratch), os.path.realpath(options.folder)]

    def is_shared(name: str) -> bool:
        return is_within(name, own) or caches.is_a_librarys_write(name, options.caches)

    def is_copied_on_write(name: str) -> bool:
        return options.is_confined and not is_within(name, options.caches.values())

    overlay = Overlay(folder.overlay, is_shared, is_copied_on_write)
    caches.keep_compilers_in(options.caches)
    python_files.redirect(overlay)
    if options.is_confined:
        vars(mmap)["mmap"] = mappings.SparingMapping
    for name, hook in {**libraries.hooks(overlay), **trackers.hooks(folder.mlflow)}.items():
        after_import(name, hook)
