"""Redirects the libraries that open files in compiled code, by giving them the overlay's backing path."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from gputui.after_import import after_import
from gputui.probe.trial.guard.overlay import Overlay
from gputui.torch_private.without_torch import JIT_LOADER, NATIVE_FILE_OPENERS

if TYPE_CHECKING:
    from _typeshed import StrOrBytesPath, StrPath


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


def redirect(overlay: Overlay) -> None:
    """Patches each library once it has been imported."""
    for module, openers in _BY_MODULE.items():
        after_import(module, functools.partial(_redirect_all, overlay, openers))
    after_import("sqlite3.dbapi2", functools.partial(_redirect_sqlite, overlay))


def _redirect_all(overlay: Overlay, openers: list[_Opener], module: ModuleType) -> None:
    for opener in openers:
        *path, name = opener.name.split(".")
        owner: Any = module
        for part in path:
            owner = getattr(owner, part, None)
        if hasattr(owner, name):
            setattr(owner, name, _redirected(overlay, opener, getattr(owner, name)))


def _redirected(overlay: Overlay, opener: _Opener, original: Callable[..., Any]) -> Callable[..., Any]:
    def redirected_path(path: object, mode: str | None) -> object:
        if not isinstance(path, (str, os.PathLike)) or "://" in os.fspath(path):
            return path
        try:
            return backing_path_for(path, mode)
        except OSError:
            if opener.raises:
                raise
            return os.path.join(os.devnull, os.path.basename(path))  # Nothing can be opened there.

    def backing_path_for(path: StrPath, mode: str | None) -> StrPath:
        name = overlay.name_of(path)
        letters = set(opener.mode or mode or "r") if opener.writes is None else set()
        if opener.writes or "w" in letters:
            return overlay.path_to_write(name, keep=False)
        if letters & set("xa+"):
            return overlay.path_to_update(name)
        # torch.load goes by a file's ending, which a link's target may lack.
        return path if (backing := overlay.backing_path(name)) == name else backing

    @functools.wraps(original, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        given, position = list(arguments), opener.position
        mode = given[position + 1] if len(given) > position + 1 else options.get("mode", "r")
        if len(given) > position:
            given[position] = redirected_path(given[position], mode)
        elif opener.keyword in options:
            options[opener.keyword] = redirected_path(options[opener.keyword], mode)
        return original(*given, **options)

    return _proxy_class(original, call) if isinstance(original, type) else call


def _proxy_class(original: type, make: Callable[..., Any]) -> type:
    """A class whose instances are the original's, so that it serves in `isinstance` and in annotations."""
    delegated = {
        "__instancecheck__": lambda _, instance: isinstance(instance, original),
        "__getattr__": lambda _, name: getattr(original, name),
    }
    metaclass = type("StandIn", (type,), delegated)
    members = {"__new__": lambda _, *arguments, **options: make(*arguments, **options)}
    return cast(type, metaclass(original.__name__, (), members))


def _redirect_sqlite(overlay: Overlay, module: ModuleType) -> None:
    original = module.connect

    @functools.wraps(original)
    def connect(database: StrOrBytesPath, *arguments: Any, **options: Any) -> Any:
        text = os.fsdecode(database)
        path, mark, query = text[5:].partition("?") if text.startswith("file:") else (text, "", "")
        if path not in ("", ":memory:") and "mode=ro" not in query and "mode=memory" not in query:
            backing = overlay.path_to_update(overlay.name_of(path))
            database = f"file:{backing}{mark}{query}" if text.startswith("file:") else backing
        return original(database, *arguments, **options)

    vars(module)["connect"] = connect
