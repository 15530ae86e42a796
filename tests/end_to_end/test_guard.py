"""A trial sees its files as it would bare, and leaves the user's as they were."""

import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest

from gputui.config import presets, resolve
from gputui.probe.trial.guard.kernel import landlock
from gputui.protocol.trials import TrialOptions
from gputui.recorder import launch
from support.commands import GPUTUI, ROOT, SCRIPTS, script, verdict_of
from support.processes import wait_for
from support.tuning import contents

pytestmark = pytest.mark.forks("gputui")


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


def as_a_trial(folder, command):
    """The run of a command as a trial. The folder must be as it was."""
    before, config = contents(folder), resolve.resolve(presets.of_command(command))
    run = launch.start(config, launch.LaunchOptions(cwd=str(folder), trial=TrialOptions()))
    wait_for(lambda: not run.is_live())
    assert contents(folder) == before
    return run


def guarded(folder, *arguments):
    """What Python prints as a trial."""
    return as_a_trial(folder, [sys.executable, *arguments]).output_path().read_text()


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
def test_a_write_that_goes_around_pythons_functions_is_redirected_too(tmp_path, way):
    code = f"import io, os, posix; {way}; print(os.path.exists('notes.txt') and open('notes.txt').read())"
    assert guarded(project(tmp_path / "mine"), "-c", code) in ("\n", "False\n")


def test_python_sees_what_a_wrapper_has_done(tmp_path):
    look = "import os; print(os.listdir('old'), sorted(os.listdir('data')), open('runs/1/log').read())"
    line = f"""set -e
        rm -rf old; mkdir old; mkdir -p runs/1 runs/2 runs/1; cp best.txt runs/1; echo said > runs/1/log
        mv data/a.txt data/z.txt; echo data/b.txt | xargs rm; find junk -delete; chmod 0 kept.txt
        {sys.executable} -c "{look}" | tee log.txt
    """
    run = as_a_trial(project(tmp_path / "mine"), ["bash", "-c", line])
    assert run.output_path().read_text() == "[] ['c.txt', 'z.txt'] said\n\n"


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_FILE_SEEDS", 3))))
def test_no_random_work_of_a_shell_or_of_python_changes_a_real_file(tmp_path, seed):
    command = [sys.executable, str(SCRIPTS / "random_harm.py"), str(seed)]
    bare = project(tmp_path / "bare")
    before = contents(bare)
    subprocess.run(command, cwd=bare, check=True, capture_output=True)
    assert sum(contents(bare).get(path) != what for path, what in before.items()) > len(before) / 2
    assert as_a_trial(project(tmp_path / "mine"), command).output_path().read_text().endswith("done\n")


@pytest.mark.parametrize("version", [1, 2, 3, landlock.version()])
def test_each_version_of_landlock_keeps_the_files_and_lets_a_cache_move_its_own(tmp_path, version):
    """The launcher is told an older version than the kernel's, and so asks only for what that one has."""
    folder, own = project(tmp_path / "mine"), tmp_path / "own"
    (own / "draft").mkdir(parents=True)
    move = f"import os; open('{own}/draft/a', 'w'); os.rename('{own}/draft/a', '{own}/a')"
    line = f'{sys.executable} {SCRIPTS / "random_harm.py"} 0; {sys.executable} -c "{move}"'
    code = f"""if True:
        import sys; sys.path.append("{ROOT}")
        from gputui.probe.trial.guard import launcher
        from gputui.probe.trial.guard.kernel import landlock
        landlock.version = lambda: {version}
        launcher._confine(["sh", "-c", {line!r}], launcher.TrialFolder("{own}"), ["{own}"])
    """
    before = contents(folder)
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, capture_output=True)
    assert (contents(folder), (own / "a").exists()) == (before, True)


def test_a_dataset_in_shared_memory_is_kept_and_a_trials_own_files_there_are_removed(tmp_path):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as users:
        line = (
            f"echo more >> {users.name}; rm {users.name}; echo own > {users.name}.new; cat {users.name}.new"
        )
        run = as_a_trial(project(tmp_path / "mine"), ["sh", "-c", line])
        assert (run.output_path().read_text(), Path(users.name).read_text()) == ("own\n", "")
        assert not os.path.exists(f"{users.name}.new")


def test_what_is_staged_in_the_temporary_folder_is_read_and_kept(tmp_path, monkeypatch):
    staged = project(tmp_path / "staged")
    monkeypatch.setenv("TMPDIR", str(staged))
    line = 'cd "$TMPDIR"; cat data/a.txt; echo new > own; cat own; rm -r data/ notes.txt'
    run = as_a_trial(project(tmp_path / "mine"), ["sh", "-c", line])
    assert run.output_path().read_text().startswith("the user's data/a.txtnew\n")
    assert ((staged / "data/a.txt").exists(), (staged / "notes.txt").exists()) == (True, True)


@pytest.mark.skipif(landlock.version() < 6, reason="needs Linux 6.12")
def test_a_trial_cannot_kill_another_job(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as other:
        as_a_trial(project(tmp_path / "mine"), ["sh", "-c", f"kill {other.pid}"])
        assert other.poll() is None
        other.kill()


def test_a_mapping_that_is_dropped_and_a_file_store_are_read_back(tmp_path):
    folder = project(tmp_path / "mine")
    np.zeros(1_000_000, dtype="f4").tofile(folder / "big.bin")
    code = """if True:
        import numpy as np, torch.distributed

        np.memmap("big.bin", "f4")[999_999] = 7
        store = torch.distributed.FileStore("rendezvous", 1)
        store.set("rank", "0")
        print(np.memmap("big.bin", "f4", "r")[-1], store.get("rank"))
    """
    assert guarded(folder, "-c", code) == "7.0 b'0'\n"


def test_a_file_is_copied_only_once_it_is_written_to(tmp_path):
    folder = project(tmp_path / "mine")
    np.arange(1_000_000, dtype="f4").tofile(folder / "big.bin")
    with closing(sqlite3.connect(folder / "rows.db")) as database:
        database.executescript("create table rows (value); insert into rows values (1)")
    code = """if True:
        import h5py, numpy as np, os, sqlite3

        def copies():
            written = os.path.dirname(os.environ["GPUTUI_PIPE"]) + "/overlay/written"
            return sorted(os.popen(f"find {written} -type f -printf '%f '").read().split())

        array, database = np.memmap("big.bin", "f4"), sqlite3.connect("rows.db")
        second, notes = sqlite3.connect("rows.db"), open("notes.txt", "r+")
        np.memmap("big.bin", "f4").sum()
        print(array[7], database.execute("select * from rows").fetchall(), notes.read(3), copies())
        array[7] = 0
        array.flush()
        array[8] = 0
        database.execute("insert into rows values (2)")
        database.commit()
        notes.seek(4)
        notes.write("USER")
        notes.close()
        rows = second.execute("select * from rows").fetchall()
        print(np.fromfile("big.bin", "f4")[6:9], rows, open("notes.txt").read(), copies())
    """
    assert guarded(folder, "-c", code).splitlines() == [
        "7.0 [(1,)] the []",
        "[6. 0. 0.] [(1,), (2,)] the USER's notes.txt ['big.bin', 'notes.txt', 'rows.db']",
    ]


@pytest.mark.parametrize("command", ["tune", "fit"])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("mkfifo queue", "mkfifo was not allowed to write {}/queue"),
        ("mkdir out; cd out", "mkdir wrote {}/out"),
    ],
)
def test_a_write_that_ends_a_trial_is_named_with_what_to_run_instead(tmp_path, command, line, words):
    options = ["--max", 2] if command == "fit" else []
    failure = verdict_of(command, *options, "--", "sh", "-ec", line, "{batch_size}", code=3)["failure"]
    assert words.format(tmp_path) in failure and "`gputui run -- sh -ec" in failure


def test_a_failure_that_is_not_about_a_file_blames_no_write():
    line = f"echo started > log; {sys.executable} -c '1 / 0'"
    assert "wrote" not in verdict_of("tune", "--", "sh", "-c", line, code=3)["failure"]


@pytest.mark.parametrize("command", [["tune"], ["fit", "--max", "1"]])
@pytest.mark.forks()
def test_with_no_landlock_trials_are_refused_unless_they_may_go_unconfined(tmp_path, command):
    def run(*options):
        script = ["--", sys.executable, "-c", "open('notes.txt', 'w'); raise KeyError('ran')", "{batch_size}"]
        words = [sys.executable, SCRIPTS / "without_landlock.py", *GPUTUI, *command, *options, *script]
        return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)

    before = contents(folder := project(tmp_path / "mine"))
    refused, accepted = run(), run("--unconfined")
    assert (refused.returncode, "no Landlock" in refused.stderr, "--unconfined" in refused.stderr) == (
        2,
        True,
        True,
    )
    assert (accepted.returncode, "KeyError: 'ran'" in accepted.stdout, contents(folder)) == (3, True, before)


def test_a_trial_leaves_no_bytecode_but_fills_the_caches_of_models(tmp_path, monkeypatch):
    folder = project(tmp_path / "mine")
    (folder / "helper.py").write_text("")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "new" / "cache"))
    hub = tmp_path / "new" / "cache" / "hub"
    code = f"""if True:
        import helper, os, torch
        os.makedirs('{hub}', exist_ok=True)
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
