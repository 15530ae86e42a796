"""Libraries that open files in compiled code. They are given the place that the overlay has for the file."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, cast

from gputui.probe.trial.guard.overlay import Overlay
from gputui.torch_private.without_torch import JIT_LOADER, NATIVE_FILE_OPENERS


class _Opener(NamedTuple):
    name: str
    """As its module would write it."""
    position: int
    keyword: str
    """With `position`, the argument that is the path."""
    writes: bool | None
    """None if the argument after the path is a mode that says so."""
    raises: bool = True
    """Whether a missing folder is an exception. OpenCV only returns False."""
    mode: str | None = None
    """The mode that it always opens with, if it takes none."""


_BY_MODULE = {
    "torch.serialization": [
        *(_Opener(*opener) for opener in NATIVE_FILE_OPENERS),
        _Opener("load", 0, "f", False),
    ],
    JIT_LOADER: [_Opener("load", 0, "f", False)],
    "torch.distributed": [_Opener("FileStore.__init__", 1, "file_name", None, mode="a")],
    "lmdb": [_Opener("open", 0, "path", False), _Opener("Environment", 0, "path", False)],
    "pyarrow.parquet.core": [
        _Opener("ParquetWriter.__init__", 1, "where", True),
        _Opener("read_table", 0, "source", False),
    ],
    "pyarrow.dataset": [_Opener("write_dataset", 1, "base_dir", True)],
    "safetensors": [
        _Opener("serialize_file", 1, "filename", True),
        _Opener("safe_open", 0, "filename", False),
    ],
    "pyarrow": [_Opener("memory_map", 0, "path", None), _Opener("OSFile", 0, "path", None)],
    "h5py": [_Opener("File.__init__", 1, "name", None)],
    "cv2": [
        _Opener("imwrite", 0, "filename", True, raises=False),
        _Opener("VideoWriter", 0, "filename", True, raises=False),
        _Opener("imread", 0, "filename", False, raises=False),
    ],
    "tokenizers": [
        _Opener("Tokenizer.save", 1, "path", True),
        _Opener("Tokenizer.from_file", 0, "path", False),
    ],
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
        *path, name = opener.name.split(".")
        owner: Any = module
        for part in path:
            owner = getattr(owner, part, None)
        if hasattr(owner, name):
            setattr(owner, name, _redirected(overlay, opener, getattr(owner, name)))


def _redirected(overlay: Overlay, opener: _Opener, original: Any) -> Any:
    def moved(path: Any, mode: Any) -> Any:
        if not isinstance(path, (str, os.PathLike)) or "://" in os.fspath(path):
            return path
        try:
            return place_for(path, mode)
        except OSError:
            if opener.raises:
                raise
            return os.path.join(os.devnull, os.path.basename(path))  # Nothing can be opened there.

    def place_for(path: Any, mode: Any) -> Any:
        name = overlay.name_of(path)
        letters = set(opener.mode or mode or "r") if opener.writes is None else set()
        if opener.writes or "w" in letters:
            return overlay.place_to_write(name, keep=False)
        if letters & set("xa+"):
            return overlay.place_to_update(name)
        # torch.load goes by a file's ending, which a link's target may lack.
        return path if (place := overlay.place_of(name)) == name else place

    @functools.wraps(original, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        given, position = list(arguments), opener.position
        mode = given[position + 1] if len(given) > position + 1 else options.get("mode", "r")
        if len(given) > position:
            given[position] = moved(given[position], mode)
        elif opener.keyword in options:
            options[opener.keyword] = moved(options[opener.keyword], mode)
        return original(*given, **options)

    return _class_for(original, call) if isinstance(original, type) else call


def _class_for(original: type, make: Callable[..., Any]) -> type:
    """A class whose instances are the original's, so that it serves in `isinstance` and in annotations."""
    as_the_original = {
        "__instancecheck__": lambda _, one: isinstance(one, original),
        "__getattr__": lambda _, name: getattr(original, name),
    }
    kind = type("StandIn", (type,), as_the_original)
    members = {"__new__": lambda _, *arguments, **options: make(*arguments, **options)}
    return cast(type, kind(original.__name__, (), members))


def _redirect_sqlite(overlay: Overlay, module: ModuleType) -> None:
    original = module.connect

    @functools.wraps(original)
    def connect(database: Any, *arguments: Any, **options: Any) -> Any:
        text = os.fsdecode(database)
        path, mark, query = text[5:].partition("?") if text.startswith("file:") else (text, "", "")
        if path not in ("", ":memory:") and "mode=ro" not in query and "mode=memory" not in query:
            place = overlay.place_to_update(overlay.name_of(path))
            database = f"file:{place}{mark}{query}" if text.startswith("file:") else place
        return original(database, *arguments, **options)

    vars(module)["connect"] = connect
