"""The job's own cores and RAM, under the cgroups of Docker, Kubernetes and Slurm."""

import os

import pytest

from gputui.protocol import resources

V1 = "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n0::/\n"


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step\n",
            {"job/memory.max": 32_000, "job/memory.current": 31_700, "job/memory.stat": "inactive_file 200"}
            | {
                "job/step/memory.max": "max",
                "job/cpu.max": "300000 100000",
                "job/step/cpu.max": "max 100000",
            },
        ),
        (
            V1,
            {
                "memory/slurm/job/memory.limit_in_bytes": 32_000,
                "memory/slurm/job/memory.usage_in_bytes": 31_700,
            }
            | {
                "memory/slurm/job/memory.stat": "total_inactive_file 200",
                "memory/memory.limit_in_bytes": 2**63,
            }
            | {"cpu/slurm/cpu.cfs_quota_us": 300_000, "cpu/slurm/cpu.cfs_period_us": 100_000}
            | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000},
        ),
        (
            V1,  # A container has its own cgroup at the top.
            {"memory/memory.limit_in_bytes": 32_000, "memory/memory.usage_in_bytes": 31_500}
            | {"cpu/cpu.cfs_quota_us": 300_000, "cpu/cpu.cfs_period_us": 100_000},
        ),
    ],
)
def test_a_limit_at_any_level_counts(tmp_path, monkeypatch, own, files):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    assert (resources.cores(), resources.ram_bytes(), resources.spare_ram_bytes()) == (3, 32_000, 500)
