"""A trial sees its files as it would bare, and leaves the user's as they were."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import pytest

from gputui.config import presets, resolve
from gputui.protocol.trials import Orders
from gputui.recorder import launch
from support.commands import SCRIPTS, script, verdict_of
from support.processes import wait_for
from support.tuning import contents


def project(folder):
    names = ["notes.txt", "log.txt", "best.txt", "kept.txt", "doomed.txt", "target.txt", "old/model.txt"]
    for name in [*names, "data/a.txt", "data/b.txt", "data/c.txt", "junk/deep/x.txt"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
    with h5py.File(folder / "old/saved.h5", "w") as file:
        file["the user's"] = [1]
    (folder / "latest").symlink_to("old")
    (folder / "shortcut").symlink_to("target.txt")
    return folder


def guarded(folder, *arguments):
    """What Python prints as a trial. The folder must be as it was."""
    before, config = contents(folder), resolve.resolve(presets.of_command([sys.executable, *arguments]))
    run = launch.start(config, launch.Placement(cwd=str(folder), trial=Orders()))
    wait_for(lambda: not run.is_live())
    assert contents(folder) == before
    return run.output_path().read_text()


@pytest.mark.parametrize("work", ["plain", "libraries", "arrays_and_images"])
def test_a_trial_sees_what_it_would_bare_and_changes_nothing(tmp_path, work):
    arguments = ["-W", "ignore", str(SCRIPTS / "file_work.py"), work]
    bare = project(tmp_path / "bare")
    printed = subprocess.run(
        [sys.executable, *arguments], cwd=bare, capture_output=True, text=True, check=True
    )
    folder = project(tmp_path / "guarded")
    assert guarded(folder, *arguments) == printed.stdout
    assert (bare / "notes.txt").read_bytes() != (folder / "notes.txt").read_bytes()


@pytest.mark.parametrize("swapper", ["this process", "a child"])
@pytest.mark.parametrize("start", ["", "./"])
def test_a_folder_that_has_become_a_link_is_no_way_to_the_real_files(tmp_path, start, swapper):
    code = f"""if True:
        import multiprocessing, os, shutil

        def swap():
            shutil.rmtree("{start}old")
            if not os.path.exists("{start}old/model.txt"):
                os.symlink(os.path.abspath("data"), "{start}old")

        open("{start}old/model.txt").close()
        if "{swapper}" == "a child":
            child = multiprocessing.get_context("fork").Process(target=swap)
            child.start()
            child.join()
        else:
            swap()
        os.remove("{start}old/a.txt")
        with open("{start}old/b.txt", "a") as file:
            file.write(" and more")
        print(sorted(os.listdir("data")), open("data/b.txt").read())
    """
    printed = guarded(project(tmp_path / "mine"), "-c", code)
    assert printed == "['b.txt', 'c.txt'] the user's data/b.txt and more\n"


def test_a_link_that_has_been_a_folder_is_no_way_to_the_real_files(tmp_path):
    code = """if True:
        import os, shutil
        os.remove("link")
        shutil.copytree("junk", "link")
        shutil.rmtree("link")
        os.symlink(os.path.abspath("junk"), "link")
        os.remove("link/deep/x.txt")
        open("link/deep/y.txt", "w").close()
        print(os.listdir("junk/deep"))
    """
    (project(tmp_path / "mine") / "link").symlink_to("junk")
    assert guarded(tmp_path / "mine", "-c", code) == "['y.txt']\n"


def test_random_work_on_files_folders_and_links_goes_as_it_does_bare(tmp_path):
    for side in ("bare", "guarded"):
        for seed in range(300):
            folder = tmp_path / side / str(seed)
            for name in ("old/model.txt", "old/deep/x.txt", "junk/deep/x.txt"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(f"the user's {name}")
            (folder / "latest").symlink_to("old")
    work = str(SCRIPTS / "random_file_work.py")
    bare = subprocess.check_output([sys.executable, work], cwd=tmp_path / "bare", text=True)
    assert guarded(tmp_path / "guarded", work).splitlines() == bare.splitlines()


def test_a_trial_makes_no_run_in_wandb_or_mlflow(tmp_path):
    assert "tracked True False" in guarded(
        project(tmp_path / "mine"), str(SCRIPTS / "file_work.py"), "trackers"
    )


@pytest.mark.parametrize(
    "way",
    ["io.FileIO('notes.txt', 'w')", "posix.remove('notes.txt')", "open('notes.txt', 'w', opener=posix.open)"],
)
def test_a_write_that_goes_around_the_overlay_is_refused(tmp_path, way):
    assert "may not change this" in guarded(project(tmp_path / "mine"), "-c", f"import io, posix; {way}")


def test_programs_that_change_files_are_skipped_and_others_run(tmp_path):
    code = """if True:
        import os, subprocess
        os.system("mkdir -p 'exp 1'/logs && cp notes.txt 'exp 1'")
        subprocess.run(["rm", "-rf", "data"], check=True)
        subprocess.run("cd old; mv model.txt gone", shell=True, check=True)
        os.system("echo rm")
        print(os.listdir("exp 1"))
    """
    assert guarded(project(tmp_path / "mine"), "-c", code) == "rm\n['logs']\n"


def test_a_trial_leaves_no_bytecode_but_fills_the_caches_of_models(tmp_path, monkeypatch):
    folder = project(tmp_path / "mine")
    (folder / "helper.py").write_text("")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "new" / "cache"))
    hub = tmp_path / "new" / "cache" / "hub"
    code = f"""if True:
        import helper, os, torch
        os.makedirs('{hub}')
        torch.hub.download_url_to_file('file://{folder}/notes.txt', '{hub}/weights', progress=False)
        torch.save(1, '{hub}/checkpoint')
    """
    assert guarded(folder, "-c", code) == ""
    assert os.listdir(hub) == ["weights"]


def test_the_trials_of_fit_neither_save_nor_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := project(tmp_path / "mine"))
    (folder / "train.py").write_text(
        "import os, gputui\n"
        "assert not os.path.exists('checkpoint')\n"
        "open('checkpoint', 'w'), open('log.txt', 'a').write('more')\n"
        "for step in range(100): gputui.step(1 / (step + 1))\n"
    )
    before = contents(folder)
    result = verdict_of("fit", "--max", 4, "--", sys.executable, "train.py", "{batch_size}", code=0)
    assert (result["recommended"], contents(folder)) == (4, before)


def test_a_real_run_is_not_guarded():
    verdict_of("run", "--speedups", "workers", *script("tunable", "plain", "short"), code=0)
    assert Path("whole.pt").exists()
