"""The folders for runs and presets, under $GPUTUI_HOME or the user's data folder."""

import os
from pathlib import Path

from gputui.interpreter import PACKAGE
from gputui.protocol import variables


def home() -> Path:
    if chosen := os.environ.get(variables.HOME):
        return Path(os.path.expanduser(chosen)).absolute()
    from platformdirs import user_data_path

    return user_data_path("gputui")


def user_presets() -> Path:
    return home() / "presets"


def built_in_presets() -> Path:
    # A wheel carries them inside the package; a checkout has them beside it.
    packaged = PACKAGE / "_presets"
    return packaged if packaged.is_dir() else PACKAGE.parent / "presets"
