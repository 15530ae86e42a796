"""Noting a run's commit and script."""

import hashlib
import os
import subprocess

import pytest

from gputui.runs import provenance
from support.recordings import command


def git(folder, *arguments):
    words = ["git", "-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(words, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "GIT_TIMEOUT_S", 600)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    folder = tmp_path / "my project"
    (folder / "pkg").mkdir(parents=True)
    for name in ("train.py", "model.py", "results.csv", "pkg/__main__.py"):
        (folder / name).write_text(f"# {name}\n")
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "First")
    return folder


def test_a_clean_tree_may_hold_outputs(repository):
    (repository / "checkpoint.pt").touch()
    found = provenance.code_of(command(), repository)
    assert (found.commit, found.dirty) == (git(repository, "rev-parse", "HEAD"), False)
    assert (found.script, found.script_sha256) == ("train.py", hashlib.sha256(b"# train.py\n").hexdigest())


def test_two_dirty_trees_are_told_apart_by_their_code_alone(repository):
    found = []
    for name, text in (("model.py", "1"), ("results.csv", "1"), ("model.py", "2")):
        (repository / name).write_text(text)
        found.append(provenance.code_of(command(), repository))
    assert all(one.dirty for one in found)
    assert found[0] == found[1] and found[1].changes_sha256 != found[2].changes_sha256


def test_an_untracked_script_makes_the_tree_dirty(repository):
    (repository / "new.py").touch()
    assert provenance.code_of(command("python", "new.py"), repository).dirty is True


@pytest.mark.parametrize(
    ("words", "script"),
    [
        (["torchrun", "--nproc-per-node", "2", "train.py", "model.py"], "train.py"),
        (["python", "-m", "pkg"], "pkg/__main__.py"),
        (["bash", "-c", "python model.py && python train.py | tee log"], "train.py"),
        (["bash", "-c", "cd elsewhere && python train.py"], None),
        (["python", "-c", "x = 1\n" * 2000], None),
        (["python", "pipe.py"], None),
    ],
)
def test_the_script_is_found_behind_launchers(repository, words, script):
    os.mkfifo(repository / "pipe.py")
    assert provenance.code_of(command(*words), repository).script == script


def test_outside_a_repository_the_scripts_own_counts(repository, tmp_path):
    assert provenance.code_of(command("python", str(repository / "train.py")), tmp_path).dirty is False
    (tmp_path / "train.py").touch()
    found = provenance.code_of(command(), tmp_path)
    assert (found.commit, found.dirty) == (None, None) and found.script_sha256


def test_the_scripts_own_repository_counts_from_inside_another(repository, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    git(other, "clone", "-q", str(repository), ".")
    (repository / "model.py").write_text("changed")
    assert provenance.code_of(command("python", str(repository / "train.py")), other).dirty is True


def test_a_changed_file_of_settings_is_code(repository):
    for name in ("results.json", "config.json"):
        (repository / name).write_text("{}")
        git(repository, "add", name)
        assert (provenance.code_of(command(), repository).changes_sha256 is not None) == (
            name == "config.json"
        )


def test_the_repository_is_only_read(repository):
    def contents():
        return {path: path.read_bytes() for path in repository.rglob("*") if path.is_file()}

    git(repository, "config", "core.fsmonitor", "touch monitor-ran; false")
    os.utime(repository / "model.py", (1, 1))  # A plain `git status` would now rewrite the index.
    before = contents()
    assert provenance.code_of(command(), repository).dirty is False
    assert contents() == before


@pytest.mark.parametrize("program", [None, "#!/bin/sh\nexec /bin/sleep 100000\n"])
def test_a_git_that_is_missing_or_hangs_leaves_the_commit_unknown(repository, tmp_path, monkeypatch, program):
    if program:
        (tmp_path / "git").write_text(program)
        (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(provenance, "GIT_TIMEOUT_S", 0.1)
    found = provenance.code_of(command(), repository)
    assert (found.commit, found.dirty, found.script) == (None, None, "train.py")
