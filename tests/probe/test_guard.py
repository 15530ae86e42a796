"""A trial's view of the files, by itself: it behaves like the real one, and the real one stays as it is."""

import fcntl
import os
import sys
import tempfile
from pathlib import Path

import pytest
from torch._inductor.runtime.runtime_utils import default_cache_dir

from gputui.probe.trial.guard import caches
from gputui.probe.trial.guard.operations import Operations
from gputui.probe.trial.guard.overlay import Overlay, is_within, path_of


def make_project(folder):
    (folder / "out").mkdir(parents=True)
    (folder / "out/best.pt").write_text("weights")
    (folder / "notes").write_text("first")
    (folder / "latest").symlink_to("out")
    return folder


def contents(folder):
    return {str(path): path.is_file() and path.read_text() for path in folder.rglob("*")}


class RealFiles:
    open_file = staticmethod(open)

    def __getattr__(self, name):
        return getattr(os, name)


def write(files, name, text, mode="w"):
    with files.open_file(name, mode) as file:
        file.write(text)


def view(files, folder="."):
    """All that the folder holds, as these file functions show it."""
    found = {}
    for name in sorted(files.listdir(folder)):
        try:
            with files.open_file(f"{folder}/{name}") as file:
                found[name] = file.read()
        except IsADirectoryError:
            found[name] = view(files, f"{folder}/{name}")
        except FileNotFoundError:
            found[name] = "a broken link"
    return found


WORK = {
    "overwrite": lambda files: write(files, "out/best.pt", "worse"),
    "append": lambda files: write(files, "notes", " second", "a"),
    "write_through_a_link": lambda files: write(files, "latest/best.pt", "worse"),
    "remove": lambda files: (files.remove("out/best.pt"), files.rmdir("out")),
    "rename_a_folder": lambda files: files.rename("out", "old"),
    "rename_over_a_file": lambda files: files.rename("notes", "out/best.pt"),
    "write_through_a_hard_link": lambda files: (files.link("notes", "twin"), write(files, "twin", "!", "a")),
    "replace_a_link": lambda files: (
        files.remove("latest"),
        files.mkdir("latest"),
        write(files, "latest/a", ""),
    ),
}
REFUSED = {
    FileExistsError: lambda files: write(files, "notes", "", "x"),
    FileNotFoundError: lambda files: write(files, "missing/file", ""),
    IsADirectoryError: lambda files: files.remove("out"),
    OSError: lambda files: files.rmdir("out"),
}


@pytest.fixture
def trial(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path / "project"))
    (tmp_path / "shared").mkdir()
    return Operations(
        Overlay(str(tmp_path / "overlay"), lambda name: is_within(name, [f"{tmp_path}/shared"]))
    )


@pytest.mark.parametrize("work", WORK)
def test_a_trial_sees_what_a_bare_run_would_and_changes_nothing(trial, tmp_path, monkeypatch, work):
    before = contents(Path.cwd())
    WORK[work](trial)
    seen = view(trial)
    assert contents(Path.cwd()) == before
    monkeypatch.chdir(make_project(tmp_path / "bare"))
    WORK[work](RealFiles())
    assert seen == view(RealFiles())


@pytest.mark.parametrize("error", REFUSED)
def test_it_gets_the_errors_that_a_bare_run_would(trial, error):
    for files in (trial, RealFiles()):
        with pytest.raises(error):
            REFUSED[error](files)


def test_a_shared_folder_is_really_written(trial, tmp_path):
    write(trial, tmp_path / "shared/report", "done")
    assert (tmp_path / "shared/report").read_text() == "done"


def test_the_script_itself_may_not_write_to_a_cache(tmp_path):
    folders = {"HF_HUB_CACHE": str(tmp_path)}
    code = compile("allowed = is_a_librarys_write(name, folders)", "/venv/site-packages/hub.py", "exec")
    library = {"__name__": "huggingface_hub.download", "name": f"{tmp_path}/model", "folders": folders}
    exec(code, library, found := {"is_a_librarys_write": caches.is_a_librarys_write})
    assert (found["allowed"], caches.is_a_librarys_write(f"{tmp_path}/model", folders)) == (True, False)


def test_on_macos_a_folders_path_comes_from_fcntl_as_it_has_no_proc(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_GETPATH", 50, raising=False)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda descriptor, command, buffer: b"/Users/out".ljust(len(buffer), b"\0")
    )
    assert path_of(3) == "/Users/out"


def test_inductors_headers_are_a_cache_even_if_its_own_has_been_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "moved"))
    monkeypatch.chdir(make_project(tmp_path / "project"))
    assert is_within(f"{default_cache_dir()}/precompiled_headers/a.h", caches.prepare().values())
