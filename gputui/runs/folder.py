"""A run's folder: the names of its files, and how the recorder and the viewers signal through them."""

import fcntl
import os
import re
import time
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from gputui.analysis.verdict import Provenance, Verdict
from gputui.data.meta import Meta
from gputui.errors import UsageError
from gputui.events import FORMAT, to_json
from gputui.protocol.requests import ProfileKind
from gputui.runs.overflow import recovery_advice
from gputui.runs.tail import StoredTail

HEARTBEAT_TIMEOUT_S = 30
DEFAULT_GRACE_S = 120.0
END_OF_INPUT = "\x04"
"""As a typed line, it closes the command's stdin."""
_OWN_FILES = re.compile(
    r"(events\.\d+\.jsonl|output(\.\d+)?\.log)(\.rest)?|meta\.json|verdict\.json|cache\.npz|recorder\.log"
    r"|heartbeat\.\d+|pipe\.\d+\.\d+|stop(\.[\d.e+-]+|\.inf)?|input|abort|requests|problem"
    r"|notify\.log|notified\.(end|stall)(\.[0-9a-f-]+)*|trial\.(waiting|go|finished|json|json\.draft)"
    r"|\.\.?(meta|meta\.json|verdict\.json|cache\.npz)(\.[0-9a-f]+)+"  # Drafts.
)
_OWN_PROFILES = re.compile(
    r"torch-step\d+-rank\d+\.(json|csv)|python-step\d+\.(html|txt)|memory-\w+-rank\d+\.pickle"
    r"|nsys-node\d+\.(nsys-rep|qdstrm)"
)


class _Versioned(msgspec.Struct):
    format: int


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.meta_path = path / "meta.json"
        self.verdict_path = path / "verdict.json"
        self.recorder_log = path / "recorder.log"
        self.profiles = path / "profiles"
        self.requests_path = path / "requests"
        self.input_path = path / "input"
        self._held: dict[Path, int] = {}

    @cached_property
    def meta(self) -> Meta:
        try:
            data = self.meta_path.read_bytes()
            version = msgspec.json.decode(data, type=_Versioned).format
            if version > FORMAT:
                raise UsageError(
                    f"{self.path} has format {version}, and this gputui reads up to {FORMAT}. Upgrade gputui."
                )
            return msgspec.json.decode(data, type=Meta)
        except OSError as error:
            raise UsageError(f"{self.path} is not a run (meta.json: {error.strerror}).") from None
        except (ValueError, msgspec.DecodeError) as error:
            raise UsageError(f"{self.meta_path} is damaged: {error}.") from None

    def events_path(self, node: int) -> Path:
        return self.path / f"events.{node}.jsonl"

    def events_paths(self) -> list[Path]:
        held = (path for path in self._held if path.name.startswith("events."))
        return sorted({*self.path.glob("events.*.jsonl"), *held})

    def output_path(self, node: int = 0) -> Path:
        return self.path / (f"output.{node}.log" if node else "output.log")

    def hold(self, node: int) -> None:
        """Keeps a node's files open, so that its run can be followed to the end if the store is removed."""
        for path in (self.events_path(node), self.output_path(node), self.heartbeat_path(node)):
            self._held[path] = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._held[path]).atexit = False

    def tail(self, path: Path, offset: int = 0) -> StoredTail:
        """A reader of its events or its output. It must not outlive this object."""
        return StoredTail(path, offset, self._held.get(path))

    def note_output_pipe(self, node: int, inode: int) -> None:
        """Notes the pipe that is a live job's stdout, by which its processes are known."""
        with suppress(OSError):
            (self.path / f"pipe.{node}.{inode}").touch()

    def has_output_pipe(self, inode: int) -> bool:
        return any(self.path.glob(f"pipe.*.{inode}"))

    def write_meta(self, meta: Meta) -> None:
        self._replace(self.meta_path, meta)
        self.meta = meta

    def offer_meta(self, meta: Meta) -> None:
        """Writes meta.json unless another node has. A hard link does that atomically, on NFS too."""
        draft = self.path / f".meta.{os.urandom(4).hex()}"
        self._replace(draft, meta)
        try:
            with suppress(FileExistsError):
                os.link(draft, self.meta_path)
        finally:
            draft.unlink()

    def write_verdict(self, verdict: Verdict) -> None:
        self._replace(self.verdict_path, verdict)

    def stored_verdict(self) -> Verdict | None:
        """The stored verdict, or None if it is missing or damaged. The events can always be judged again."""
        try:
            data = self.verdict_path.read_bytes()
            verdict = msgspec.json.decode(data, type=Verdict, strict=False)
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        source = Provenance.of(self.meta)  # An older verdict has none.
        verdict = msgspec.structs.replace(verdict, name=self.meta.name, path=str(self.path), source=source)
        return verdict.without_secrets()

    def verdict_lacks(self, key: str) -> bool:
        """Whether the stored verdict was written before verdicts had this key."""
        try:
            return f'"{key}":'.encode() not in self.verdict_path.read_bytes()
        except OSError:
            return False

    def request_stop(self, grace_s: float = DEFAULT_GRACE_S) -> None:
        """Asks the recorders to stop the run. The grace is a file's name, which fits on a full disk."""
        try:
            (self.path / f"stop.{grace_s:g}").touch()
            (self.path / "stop").touch()
        except OSError as error:
            raise UsageError(f"Cannot ask {self.path} to stop: {error.strerror}.") from None

    def request_profile(self, kind: ProfileKind) -> None:
        _append_line(self.requests_path, kind, f"Cannot ask {self.path} for a profile")

    def stop_requested(self) -> bool:
        return (self.path / "stop").exists()

    def requested_graces(self) -> set[float]:
        """The grace of each request to stop."""
        graces = set()
        for path in self.path.glob("stop.*"):
            with suppress(ValueError):
                graces.add(float(path.name.removeprefix("stop.")))
        return graces or {DEFAULT_GRACE_S}

    def type_line(self, line: str) -> None:
        """Leaves a line for the recorder to write to the command's stdin."""
        _append_line(self.input_path, line, f"Cannot pass the line to {self.path}")

    def report_death(self) -> None:
        """Tells the other nodes that this one's workload has died, as their ranks would wait for it."""
        with suppress(OSError):
            (self.path / "abort").touch()

    def death_reported(self) -> bool:
        return (self.path / "abort").exists()

    def report_problem(self, message: str | None) -> None:
        """Stores or clears a problem's description. It is a link's target, which fits on a full disk."""
        with suppress(OSError):
            (self.path / "problem").unlink(missing_ok=True)
            if message:
                (self.path / "problem").symlink_to(message)
        # A long target needs a block of its own, and a short one none.
        if message and not (self.path / "problem").is_symlink():
            with suppress(OSError):
                (self.path / "problem").symlink_to(message.partition(". ")[0][:58] + ".")

    def problem(self) -> str | None:
        """What is wrong with the run's files, and how to mend it."""
        if self._held and not self.meta_path.exists():
            return f"The run's folder, {self.path}, was removed meanwhile. So nothing of the run is kept."
        sentences = []
        with suppress(OSError):
            sentences.append(os.readlink(self.path / "problem"))
        return " ".join(sentences + recovery_advice(self.path)) or None

    def claim_notification(self, about: str) -> bool:
        """Whether this node is the first that would send it. If that cannot be told, twice beats never."""
        try:
            (self.path / f"notified.{about}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def report_notify_failure(self, message: str) -> None:
        with suppress(OSError), (self.path / "notify.log").open("a", encoding="utf-8") as file:
            file.write(" ".join(message.split()) + "\n")

    def notify_failures(self) -> list[str]:
        try:
            lines = (self.path / "notify.log").read_text("utf-8", "replace").splitlines()
        except OSError:
            return []
        return list(dict.fromkeys(lines))

    def heartbeat_path(self, node: int) -> Path:
        return self.path / f"heartbeat.{node}"

    def claim(self, node: int) -> int:
        """Opens and locks a node's heartbeat file. The run is live for as long as the descriptor is open."""
        descriptor = os.open(self.heartbeat_path(node), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            return descriptor  # This file system has no locks, so viewers go by the file's age.
        os.write(descriptor, os.uname().nodename.encode())
        return descriptor

    def release(self, node: int, heartbeat: int) -> None:
        """Ends a claim. The run is over for that node."""
        with suppress(OSError):
            for path in (*self.path.glob(f"pipe.{node}.*"), self.heartbeat_path(node)):
                path.unlink(missing_ok=True)
        os.close(heartbeat)

    def is_live(self, apart_from: int | None = None) -> bool:
        held = {
            path: descriptor for path, descriptor in self._held.items() if path.name.startswith("heartbeat.")
        }
        paths = [path for path in {*self.path.glob("heartbeat.*"), *held} if path.suffix != f".{apart_from}"]
        return any(_is_alive(path) or (path in held and _is_locked(held[path])) for path in paths)

    def _replace(self, path: Path, value: object) -> None:
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_bytes(to_json(value, pretty=True) + b"\n")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _append_line(path: Path, line: str, on_error: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
    except OSError as error:
        raise UsageError(f"{on_error}: {error.strerror}.") from None


def _is_alive(heartbeat: Path) -> bool:
    """Whether a heartbeat's recorder lives. On its own host the lock tells; elsewhere the file's age does."""
    with suppress(OSError), heartbeat.open("rb") as file:
        if file.read() != os.uname().nodename.encode():
            return time.time() - os.fstat(file.fileno()).st_mtime < HEARTBEAT_TIMEOUT_S
        return _is_locked(file.fileno())
    return False


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def own_files(folder: RunFolder) -> list[Path]:
    """The files that are gputui's, with meta.json last. A copied run may have anything beside them.

    Raises OSError if the folder cannot be listed.
    """
    paths = [
        path for path in folder.path.iterdir() if _OWN_FILES.fullmatch(path.name) and not _is_a_folder(path)
    ]
    if _is_a_folder(folder.profiles):
        paths += [path for path in folder.profiles.iterdir() if _OWN_PROFILES.fullmatch(path.name)]
    return sorted(paths, key=lambda path: path == folder.meta_path)


def _is_a_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
