"""Telling gputui's files from a user's, in a run's folder. A copied run may have anything beside it."""

import re
from pathlib import Path

from gputui.runs.folder import RunFolder

_FILES = re.compile(
    r"(events\.\d+\.jsonl|output(\.\d+)?\.log)(\.rest)?|meta\.json|verdict\.json|cache\.npz|recorder\.log"
    r"|heartbeat\.\d+|pipe\.\d+\.\d+|stop(\.[\d.e+-]+|\.inf)?|input|abort|requests|problem"
    r"|notify\.log|notified\.(end|stall)(\.[0-9a-f-]+)*|trial\.(waiting|go|finished|json|json\.draft)"
    r"|\.\.?(meta|meta\.json|verdict\.json|cache\.npz)(\.[0-9a-f]+)+"  # Drafts.
)
_PROFILES = re.compile(
    r"torch-step\d+-rank\d+\.(json|csv)|python-step\d+\.(html|txt)|memory-\w+-rank\d+\.pickle"
    r"|nsys-node\d+\.(nsys-rep|qdstrm)"
)


def own_files(folder: RunFolder) -> list[Path]:
    """meta.json comes last. Raises OSError if the folder cannot be listed."""
    paths = [path for path in folder.path.iterdir() if _FILES.fullmatch(path.name) and not _is_a_folder(path)]
    if _is_a_folder(folder.profiles):
        paths += [path for path in folder.profiles.iterdir() if _PROFILES.fullmatch(path.name)]
    return sorted(paths, key=lambda path: path == folder.meta_path)


def _is_a_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
