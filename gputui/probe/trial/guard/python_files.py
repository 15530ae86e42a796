"""Putting the overlay's operations in the place of Python's file functions."""

from __future__ import annotations

import builtins
import functools
import io
import os
import posix
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from gputui.probe.trial.guard.operations import Operations
from gputui.probe.trial.guard.overlay import Overlay


def redirect(overlay: Overlay) -> None:
    """Replaces the functions, for good."""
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
        "getcwd": lambda: overlay.as_seen(posix.getcwd()),
    }
    for name in ("stat", "lstat", "readlink", "access", "statvfs", "listxattr", "getxattr"):
        replacements[name] = functools.partial(files.look, name)
    for name in ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "mkfifo"):
        replacements[name] = functools.partial(files.change, name)
    stand_ins: dict[Any, _StandIn] = {builtins.open: _StandIn(io, "open", files.open_file)}
    builtins.open = stand_ins[builtins.open]
    for name, replacement in replacements.items():
        if original := getattr(os, name, None):
            stand_ins[original] = _StandIn(os, name, replacement)
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in able:
                    able.add(stand_ins[original])
    _replace_the_kept_ones(stand_ins)


class _StandIn:
    """It takes a builtin's place. Like that, it is pickled by its name and does not become a method."""

    def __init__(self, module: ModuleType, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(module, name))
        self._function, self._name, self.__module__ = function, name, module.__name__
        setattr(module, name, self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __reduce__(self) -> str:
        return self._name


def _replace_the_kept_ones(stand_ins: dict[Any, _StandIn]) -> None:
    """Patches classes that took the real functions earlier, as when a .pth file imports their module."""
    for module, name in (("pathlib", "_NormalAccessor"), ("tempfile", "_TemporaryFileCloser")):
        owner = getattr(sys.modules.get(module), name, None)
        for key, member in list(vars(owner).items()) if owner else ():
            if isinstance(member, BuiltinFunctionType):
                setattr(owner, key, stand_ins.get(member, member))
            elif isinstance(member, FunctionType) and member.__defaults__:
                member.__defaults__ = tuple(stand_ins.get(one, one) for one in member.__defaults__)
