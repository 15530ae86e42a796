"""Installs the guard in a trial's Python as it starts: patches its file functions and its libraries."""

from __future__ import annotations

import builtins
import functools
import io
import mmap
import os
import posix
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from gputui.probe.trial.guard import caches, libraries, mappings, trackers
from gputui.probe.trial.guard.operations import Operations
from gputui.probe.trial.guard.overlay import Overlay, is_within
from gputui.protocol import variables
from gputui.protocol.trials import TrialFolder, TrialOptions


def install() -> None:
    options = TrialOptions.decoded(os.environ[variables.TRIAL])
    scratch = os.path.dirname(os.environ[variables.PIPE])
    folder, own = TrialFolder(scratch), [os.path.realpath(scratch), os.path.realpath(options.folder)]

    def is_passthrough(name: str) -> bool:
        return is_within(name, own) or caches.is_a_librarys_write(name, options.caches)

    def is_copied_on_write(name: str) -> bool:
        return options.is_confined and not is_within(name, options.caches.values())

    overlay = Overlay(folder.overlay, is_passthrough, is_copied_on_write)
    caches.keep_compilers_in(options.caches)
    _patch_file_functions(overlay)
    if options.is_confined:
        vars(mmap)["mmap"] = mappings.CopyOnWriteMmap
    libraries.redirect(overlay)
    trackers.redirect(folder.mlflow)


def _patch_file_functions(overlay: Overlay) -> None:
    """Puts the overlay's operations in the place of `open` and of those in `os`, for good."""
    files = Operations(overlay)
    replacements: dict[str, Callable[..., Any]] = {
        "open": files.open_descriptor,
        "listdir": files.listdir,
        "scandir": files.scandir,
        "mkdir": files.mkdir,
        "remove": files.remove,
        "unlink": files.remove,
        "rmdir": files.rmdir,
        "rename": files.rename,
        "replace": files.rename,
        "symlink": files.symlink,
        "link": files.link,
        "chdir": files.chdir,
        "getcwd": lambda: overlay.virtual_path(posix.getcwd()),
    }
    for name in ("stat", "lstat", "readlink", "access", "statvfs", "listxattr", "getxattr"):
        replacements[name] = functools.partial(files.query, name)
    for name in ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "mkfifo"):
        replacements[name] = functools.partial(files.modify, name)
    patched: dict[object, _PatchedBuiltin] = {builtins.open: _PatchedBuiltin(io, "open", files.open_file)}
    builtins.open = patched[builtins.open]
    for name, replacement in replacements.items():
        if original := getattr(os, name, None):
            patched[original] = _PatchedBuiltin(os, name, replacement)
            for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in supported:
                    supported.add(patched[original])
    _patch_saved_references(patched)


class _PatchedBuiltin:
    """It takes a builtin's place. Like that, it is pickled by its name and does not become a method."""

    def __init__(self, module: ModuleType, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(module, name))
        self._function, self._name, self.__module__ = function, name, module.__name__
        setattr(module, name, self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __reduce__(self) -> str:
        return self._name


def _patch_saved_references(patched: dict[object, _PatchedBuiltin]) -> None:
    """Patches classes that took the real functions earlier, as when a .pth file imports their module."""
    for module, name in (("pathlib", "_NormalAccessor"), ("tempfile", "_TemporaryFileCloser")):
        owner = getattr(sys.modules.get(module), name, None)
        for key, member in list(vars(owner).items()) if owner else ():
            if isinstance(member, BuiltinFunctionType):
                setattr(owner, key, patched.get(member, member))
            elif isinstance(member, FunctionType) and member.__defaults__:
                member.__defaults__ = tuple(patched.get(default, default) for default in member.__defaults__)
