"""Libraries that open files in compiled code. They are given the place that the overlay has for the file."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from gputui.probe.guard.overlay import Overlay


class _Opener(NamedTuple):
    name: str
    """Within its module, with a dot after a class."""
    position: int
    keyword: str
    """With `position`, the argument that is the path."""
    writes: bool


_BY_MODULE = {
    "torch.serialization": [
        _Opener("_open_zipfile_writer_file.__init__", 1, "name", True),
        _Opener("load", 0, "f", False),
    ],
    "torch.jit._script": [_Opener("RecursiveScriptModule.save", 1, "f", True)],
    "torch.jit._serialization": [_Opener("save", 1, "f", True), _Opener("load", 0, "f", False)],
    "torch.jit._trace": [_Opener("TopLevelTracedModule.save", 1, "f", True)],
    "safetensors": [
        _Opener("serialize_file", 1, "filename", True),
        _Opener("safe_open", 0, "filename", False),
    ],
    "pyarrow": [_Opener("memory_map", 0, "path", False)],
    "tokenizers": [_Opener("Tokenizer.save", 1, "path", True)],
}


def hooks(overlay: Overlay) -> dict[str, Callable[[ModuleType], object]]:
    """What to do with each module once it has been imported."""
    table: dict[str, Callable[[ModuleType], object]] = {
        module: functools.partial(_redirect_all, overlay, openers) for module, openers in _BY_MODULE.items()
    }
    table["sqlite3.dbapi2"] = functools.partial(_redirect_sqlite, overlay)
    return table


def _redirect_all(overlay: Overlay, openers: list[_Opener], module: ModuleType) -> None:
    for opener in openers:
        *classes, name = opener.name.split(".")
        owner: Any = getattr(module, classes[0], None) if classes else module
        if hasattr(owner, name):
            setattr(owner, name, _redirected(overlay, opener, getattr(owner, name)))


def _redirected(overlay: Overlay, opener: _Opener, original: Any) -> Any:
    def moved(path: Any) -> Any:
        if not isinstance(path, (str, os.PathLike)):
            return path
        name = overlay.name_of(path)
        place = overlay.place_to_write(name, keep=False) if opener.writes else overlay.place_of(name)
        # torch.load goes by a file's ending, which a link's target may lack.
        return path if place == name and not opener.writes else place

    @functools.wraps(original, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        given = list(arguments)
        if len(given) > opener.position:
            given[opener.position] = moved(given[opener.position])
        elif opener.keyword in options:
            options[opener.keyword] = moved(options[opener.keyword])
        return original(*given, **options)

    return call


def _redirect_sqlite(overlay: Overlay, module: ModuleType) -> None:
    original = module.connect

    @functools.wraps(original)
    def connect(database: Any, *arguments: Any, **options: Any) -> Any:
        text = os.fsdecode(database)
        path, mark, query = text[5:].partition("?") if text.startswith("file:") else (text, "", "")
        if path not in ("", ":memory:") and "mode=ro" not in query and "mode=memory" not in query:
            place = overlay.place_to_write(overlay.name_of(path), keep=True)
            database = f"file:{place}{mark}{query}" if text.startswith("file:") else place
        return original(database, *arguments, **options)

    vars(module)["connect"] = connect
