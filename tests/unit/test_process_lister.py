"""The list of the job's processes is fresh, without a scan of the machine for each sample."""

import subprocess
from unittest.mock import Mock

import pytest

from gputui.recorder.sampling import host_usage


@pytest.fixture
def scan(monkeypatch):
    """Counts the scans, with the periodic one out of the way."""
    monkeypatch.setattr(host_usage, "_RESCAN_S", 3600)
    monkeypatch.setattr(host_usage, "descendants", Mock(wraps=host_usage.descendants))
    return host_usage.descendants


def pids_in(counted):
    return {process.pid for process in counted.take()}


def test_a_child_and_a_later_grandchild_show_at_once_and_go_at_once(scan):
    counted = host_usage.ProcessLister()
    counted.take()
    command = ["sh", "-c", "read go; sh -c 'echo $$; read end'; true"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        assert child.pid in pids_in(counted)
        child.stdin.write(b"\n")
        grandchild = int(child.stdout.readline())
        assert {child.pid, grandchild} <= pids_in(counted)
    assert not {child.pid, grandchild} & pids_in(counted)
    assert scan.call_count == 3


def test_a_process_that_is_not_the_jobs_causes_no_scan(scan):
    counted = host_usage.ProcessLister()
    counted.take()
    # Its shell exits at once, so that it is no descendant by the next count.
    command = ["sh", "-c", "exec 3<&0; cat <&3 >/dev/null & echo $!"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        stranger = int(shell.stdout.readline())
        shell.wait()
        assert stranger in host_usage.psutil.pids()
        assert stranger not in pids_in(counted)
    assert scan.call_count == 1
