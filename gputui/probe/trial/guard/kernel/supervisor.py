"""The seccomp supervisor: answers the system calls that are held, from any program of a trial.

A call that stays in the trial's own folders goes on to the kernel. Any other is made here, on the overlay.
This process is under Landlock too, so a mistake here cannot reach the user's files either.
"""

from __future__ import annotations

import errno
import json
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress

from gputui.probe.trial.guard.kernel import calls, landlock
from gputui.probe.trial.guard.kernel.copy_on_write import CopyOnWrite
from gputui.probe.trial.guard.kernel.seccomp import HeldCall, Listener
from gputui.probe.trial.guard.operations import WRITING_FLAGS, Operations, keeps_content
from gputui.probe.trial.guard.overlay import Overlay, is_a_device, is_within, mode_of, os_error
from gputui.protocol.trials import OutsideWrite, TrialFolder

_AT_FDCWD, _AT_REMOVEDIR, _RENAME_NOREPLACE = -100, 0x200, 1
_CREAT_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_OWN_PROCESS = re.compile(r"^/proc/(self|thread-self)(?=/)|^/dev(?=/fd/)")
_TORCHS_SHARED_TENSOR = re.compile(r"/dev/shm/torch_\w+")


class Supervisor:
    def __init__(self, listener: Listener, folder: TrialFolder, writable: Iterable[str]) -> None:
        """`writable` are the folders that Landlock lets the trial write to."""
        self._listener, self._folder, self._writable = listener, folder, list(writable)
        self._users_shared_memory: set[str] = set()
        with suppress(OSError):
            self._users_shared_memory = set(os.listdir(landlock.SHARED_MEMORY))
        self._overlay = Overlay(folder.overlay, self._is_writable)
        self._operations = Operations(self._overlay)
        self._copy_on_write = CopyOnWrite(listener, self._overlay)
        self._can_move = landlock.version() >= landlock.MOVES_BETWEEN_FOLDERS

    def serve(self) -> None:
        while True:
            with suppress(OSError):  # The caller has been killed.
                call = self._listener.receive()
                try:
                    result = self._answer(call)
                except Exception as error:
                    result = -(getattr(error, "errno", None) or errno.EIO)
                self._listener.answer(call, result)

    def _is_writable(self, name: str) -> bool:
        """Users keep datasets in /dev/shm too, so there only the files that are new count."""
        folder, entry = os.path.split(name)
        if folder == landlock.SHARED_MEMORY:
            is_redirected = mode_of(self._folder.written + name)
            return entry not in self._users_shared_memory and not is_redirected
        return is_within(name, self._writable)

    def _answer(self, call: HeldCall) -> int | None:
        """As `Listener.answer` takes it."""
        if call.action in calls.ON_A_DESCRIPTOR:
            return self._copy_on_write.answer(call)
        paths = [_path_in(call, "at", "path")]
        if call.action == "unlink" and self._is_a_shared_tensor(paths[0]):
            return None  # By far the commonest call.
        if "new_path" in call.arguments:
            paths.append(_path_in(call, "new_at", "new_path"))
        if call.action == "metadata":
            return self._change_metadata(paths[0])
        if call.action == "open" and not _flags_of(call) & WRITING_FLAGS:
            return self._open_folder(call, paths[0])
        follows = call.action in ("open", "truncate")
        real_paths = [_real_path(path, follows=follows) for path in paths]
        if all(is_a_device(path) or self._is_writable(path) for path in real_paths):
            if not self._needs_the_overlay(call, real_paths):
                self._note_shared_memory(call, real_paths[-1])
                return None
            return self._redirect(call, paths)
        try:
            result = self._redirect(call, paths)
        except PermissionError:
            self._note_write(call, paths[-1], was_refused=True)
            raise
        self._note_write(call, paths[-1], was_refused=False)
        return result

    def _is_a_shared_tensor(self, path: str) -> bool:
        return bool(_TORCHS_SHARED_TENSOR.fullmatch(path)) and self._is_writable(path)

    def _needs_the_overlay(self, call: HeldCall, paths: list[str]) -> bool:
        """Whether Landlock would refuse a call, although it stays in the trial's own folders."""
        if call.action == "mkdir" and os.path.dirname(paths[0]) == landlock.SHARED_MEMORY:
            self._users_shared_memory.add(os.path.basename(paths[0]))  # From now on it is redirected.
            return True
        folders = {os.path.dirname(path) for path in paths}
        is_limited = not self._can_move or landlock.SHARED_MEMORY in folders
        return call.action == "rename" and len(folders) > 1 and is_limited

    def _redirect(self, call: HeldCall, paths: list[str]) -> int:
        operations, path, flags = self._operations, paths[0], call.integer("flags")
        if call.action == "open":
            return self._open(call, path, _flags_of(call))
        if call.action == "mkdir":
            # `mkdir -p` would go on from EEXIST with a chdir, which cannot find a folder of the overlay.
            if os.path.lexists(path) or not stat.S_ISDIR(self._overlay.mode(self._overlay.name_of(path))):
                operations.mkdir(path, call.integer("mode"))
        elif call.action == "rmdir" or (call.action == "unlink" and flags & _AT_REMOVEDIR):
            operations.rmdir(path)
        elif call.action == "unlink":
            operations.remove(path)
        elif call.action == "rename":
            if flags & ~_RENAME_NOREPLACE:
                raise os_error(errno.EINVAL, path)
            if flags and self._overlay.mode(self._overlay.name_of(paths[1], follow=False)):
                raise os_error(errno.EEXIST, paths[1])
            operations.rename(*paths)
        elif call.action == "link":
            operations.link(*paths)
        elif call.action == "symlink":
            operations.symlink(call.text("target"), path)
        elif call.action == "truncate":
            operations.modify("truncate", path, call.arguments["length"])
        else:  # A FIFO or a device, which another program would have to find.
            raise os_error(errno.EACCES, path)
        return 0

    def _open(self, call: HeldCall, path: str, flags: int) -> int:
        name = self._overlay.name_of(path)
        may_defer_copy = keeps_content(flags) and self._overlay.is_a_users_file(name)
        if may_defer_copy and (descriptor := self._copy_on_write.open(call, name, flags)):
            return descriptor
        backing = self._operations.path_to_open(path, flags)
        return self._listener.open_for(call, backing, flags, call.integer("mode"))

    def _open_folder(self, call: HeldCall, path: str) -> int | None:
        if os.path.lexists(path):
            return None
        backing = self._overlay.backing_path(self._overlay.name_of(path, follow=False))
        if not stat.S_ISDIR(mode_of(backing)):
            return None
        return self._listener.open_for(call, backing, _flags_of(call) & ~os.O_PATH)

    def _change_metadata(self, path: str) -> int | None:
        """A user's file keeps its mode, owner and times. The call succeeds, as the script expects."""
        target, link = _real_path(path, follows=True), _real_path(path, follows=False)
        if self._is_writable(target) and (self._is_writable(link) or is_a_device(link)):
            return None
        if not self._overlay.mode(self._overlay.name_of(path, follow=False)):
            raise os_error(errno.ENOENT, path)
        return 0

    def _note_shared_memory(self, call: HeldCall, path: str) -> None:
        """The recorder removes what is left there when the trial has been killed."""
        if os.path.dirname(path) == landlock.SHARED_MEMORY and not mode_of(path) and call.action != "unlink":
            with open(self._folder.shared_memory, "ab") as file:
                file.write(os.fsencode(path) + b"\0")

    def _note_write(self, call: HeldCall, path: str, *, was_refused: bool) -> None:
        with suppress(OSError), open(self._folder.outside_writes, "a") as file:
            program = os.path.basename(os.readlink(f"/proc/{call.thread}/exe"))
            name = self._overlay.name_of(path, follow=False)
            file.write(json.dumps(OutsideWrite(program, name, was_refused)) + "\n")


def _flags_of(call: HeldCall) -> int:
    return call.integer("flags", _CREAT_FLAGS)


def _path_in(call: HeldCall, at: str, argument: str) -> str:
    """An absolute path that leads this process to the file that the caller means."""
    path, process = call.text(argument), f"/proc/{call.thread}"
    if path.startswith("/"):
        return _OWN_PROCESS.sub(process, path)
    descriptor = call.integer(at, _AT_FDCWD)
    if path:
        start = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
        return os.path.join(os.readlink(f"{process}/{start}"), path)
    if descriptor == _AT_FDCWD:
        raise os_error(errno.ENOENT, path)
    return f"{process}/fd/{descriptor}"


def _real_path(path: str, *, follows: bool) -> str:
    """Where the kernel would find it. `follows` says whether a link that it ends in is followed too."""
    folder, entry = os.path.split(path.rstrip("/"))
    if follows or entry in ("", ".", ".."):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), entry)
