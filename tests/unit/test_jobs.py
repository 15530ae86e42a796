"""Who the processes on a GPU are, and typed commands."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from gputui.config import shell_line
from gputui.errors import UsageError
from gputui.hardware import jobs
from gputui.hardware.gpus import GpuProcess
from gputui.recorder.attached import open_files
from gputui.recorder.sampling.host_usage import HostUsage
from support.processes import wait_for

FOREIGN = 2**22 + 1


def found(*listings):
    cards = [
        SimpleNamespace(info=SimpleNamespace(index=index), processes=listing.copy)
        for index, listing in enumerate(listings)
    ]
    return [(job.gpu, job.used_bytes, job.owner and job.owner.pid) for job in jobs.JobFinder(cards).jobs()]


@pytest.fixture
def trainer_in_a_container(tmp_path, monkeypatch):
    """A process that holds a stand-in for CUDA's file, and has a fork as a DataLoader would."""
    (tmp_path / "uvm").touch()
    monkeypatch.setattr(jobs, "_DRIVER", tmp_path / "uvm")
    monkeypatch.setattr(jobs, "_CUDA_FILE", str(tmp_path / "uvm"))
    monkeypatch.setattr(jobs, "_is_in_a_container", lambda: True)
    code = "import os; file = open('uvm'); os.fork(); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as one:
        wait_for(psutil.Process(one.pid).children)
        yield one.pid


def test_a_hosts_id_is_not_taken_for_the_containers_process_of_that_number(trainer_in_a_container):
    assert found([GpuProcess(os.getpid(), 5)]) == [(0, 5, trainer_in_a_container)]


def test_of_several_foreign_ids_none_is_guessed_to_be_the_containers_job(trainer_in_a_container):
    one, other = GpuProcess(FOREIGN, 5), GpuProcess(None, 7)
    assert found([one, other], []) == [(0, 7, None), (0, 5, None), (0, None, trainer_in_a_container)]
    assert found([one], [other]) == [(None, None, trainer_in_a_container), (0, 5, None), (1, 7, None)]


def test_an_id_that_the_driver_has_translated_is_believed(trainer_in_a_container):
    listed = [GpuProcess(trainer_in_a_container, 7), GpuProcess(FOREIGN, 5)]
    assert found(listed) == [(0, 7, trainer_in_a_container), (0, 5, None)]


def test_another_users_forks_do_not_each_add_their_parents_ram(trainer_in_a_container, monkeypatch):
    def refuse(process):
        raise psutil.AccessDenied(process.pid)

    monkeypatch.setattr(psutil.Process, "memory_full_info", refuse)
    family = [psutil.Process(trainer_in_a_container), *psutil.Process(trainer_in_a_container).children()]
    largest = max(process.memory_info().rss for process in family)
    assert HostUsage(1).read(family).ram_bytes == pytest.approx(largest, rel=0.1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("python train.py --name 'a b'", ["python", "train.py", "--name", "a b"]),
        ("python train.py --only 'a*'", ["python", "train.py", "--only", "a*"]),
        ("A=1 python train.py", ["env", "A=1", "python", "train.py"]),
        ("python ~/train.py", ["bash", "-c", "python ~/train.py"]),
        ("python train.py | tee log", ["bash", "-o", "pipefail", "-c", "python train.py | tee log"]),
    ],
)
def test_a_typed_line_gets_a_shell_only_if_it_needs_one_and_is_offered_as_it_was_typed(line, words):
    assert (shell_line.split_line(line), shell_line.join_words(words)) == (words, line)


@pytest.mark.parametrize(
    ("line", "words"),
    [(" ", "Type a command"), ("python a.py &", "Leave out"), ("python 'a", "no closing quotation")],
)
def test_a_line_that_is_no_command_is_refused(line, words):
    with pytest.raises(UsageError, match=words):
        shell_line.split_line(line)


def test_a_log_that_loses_its_name_stays_readable_without_proc(tmp_path):
    log, link = tmp_path / "train.log", tmp_path / "link"
    log.write_text("loss 1")
    link.hardlink_to(log)
    file = open_files.WrittenFile(str(log), str(link), open_files.identity_of(log.stat()))
    log.unlink()
    path = file.lasting_path()
    link.unlink()
    assert path.read_text() == "loss 1"
    assert not path.is_relative_to("/proc")
