"""Refusing a command that plainly keeps the probe, and so the guard, out of its Python."""

import os
import re
from pathlib import Path

from gputui.errors import UsageError

_PYTHON = re.compile(r"python[\d.]*")
_HIDES_THE_PROBE = re.compile(r"-[bBdOqsuvP]*[IES][a-zA-Z]*")
_REPLACES_THE_PATH = re.compile(r"(?m)^[^#\n]*?(?<![\w${])PYTHONPATH=(?!.*\$\{?PYTHONPATH)")
_MOST_SCRIPT_BYTES = 200_000


def check_guardable(command: list[str], cwd: str | None = None) -> None:
    """Raises UsageError if it does."""
    for index, word in enumerate(command):
        if _PYTHON.fullmatch(os.path.basename(word)):
            _check_options(command[index + 1 :])
        if _REPLACES_THE_PATH.search(word):
            raise UsageError(
                "The command replaces PYTHONPATH, so its trials cannot be kept from your files. "
                "Set it before `gputui` instead."
            )
        if _REPLACES_THE_PATH.search(_shell_script(Path(cwd or "", word))):
            raise UsageError(
                f"{word} replaces PYTHONPATH, so its trials cannot be kept from your files. "
                "Add to it instead, as in PYTHONPATH=.:$PYTHONPATH."
            )


def _check_options(arguments: list[str]) -> None:
    for option in arguments:
        if _HIDES_THE_PROBE.fullmatch(option):
            raise UsageError(f"Under `python {option}` trials cannot be kept from your files. Leave it out.")
        if not option.startswith("-") or option in ("-c", "-m"):
            return


def _shell_script(path: Path) -> str:
    """Its text, or nothing if it is none."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    with path.open(errors="replace") as file:
        text = file.read(_MOST_SCRIPT_BYTES)
    return text if path.suffix in (".sh", ".bash") or re.match(r"#!.*\b(ba|z|da)?sh\b", text) else ""
