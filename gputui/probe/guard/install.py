"""Putting the guard in place, as a trial's Python starts. It needs only the standard library."""

from __future__ import annotations

import os
import sys

from gputui.probe import link
from gputui.probe.boot import AfterImport
from gputui.probe.guard import files, libraries, programs, trackers
from gputui.probe.guard.overlay import Overlay
from gputui.protocol import variables
from gputui.protocol.trials import Orders


def install() -> None:
    scratch = os.path.dirname(os.environ[variables.PIPE])
    run_folder = Orders.decoded(os.environ[variables.TRIAL]).folder
    overlay = Overlay(link.beside_the_pipe("overlay"), [scratch, run_folder])
    files.redirect(overlay, temporary=link.beside_the_pipe("tmp"))
    programs.skip_those_that_change_files()
    os.environ["WANDB_MODE"] = "disabled"
    hooks = {**libraries.hooks(overlay), **trackers.hooks(link.beside_the_pipe("mlflow"))}
    for name in [name for name in hooks if name in sys.modules]:
        hooks.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, AfterImport(hooks))
