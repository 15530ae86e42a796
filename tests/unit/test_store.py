"""Finding runs, and the cache of a long one."""

import msgspec
import pytest

from gputui import events
from gputui.analysis.judge import judge
from gputui.data.run import RunData
from gputui.runs import cache, store
from gputui.runs.run import Run
from support.recordings import recording


def test_a_run_is_found_by_id_prefix_name_last_and_path():
    folder = recording()
    for reference in (folder.meta.id, folder.meta.id[:3], "qwen-smoke", "last", folder.path):
        assert store.find(str(reference)).path == folder.path


@pytest.mark.parametrize("name", ["profiled", "qwen-smoke", "script-resumed"])
def test_the_cache_changes_nothing_and_is_ignored_when_it_is_damaged_or_stale(monkeypatch, name):
    def described(run):
        series = {
            name: (one.x.tolist(), one.y.tolist()) for name, one in run.lead.columns.items() if len(one)
        }
        return events.to_json(
            [msgspec.structs.replace(judge(run), id="", path=""), series, list(run.lead.logged)]
        )

    folder = recording(name)
    path, expected = folder.events_path(0), described(Run(folder))
    whole = path.read_bytes()
    monkeypatch.setattr(cache, "WORTH_IT_BYTES", len(whole) // 2)
    path.write_bytes(whole[: len(whole) * 2 // 3])
    Run(folder)
    path.write_bytes(whole)
    assert cache.restore(folder.path, RunData(folder.meta, "")) is not None
    assert described(Run(folder)) == expected

    monkeypatch.setattr(cache, "WORTH_IT_BYTES", 10**9)
    saved = (folder.path / "cache.npz").read_bytes()
    for damaged in (b"", saved[:100], saved[:-5000], saved[:9000] + b"xxxx" + saved[9004:]):
        (folder.path / "cache.npz").write_bytes(damaged)
        assert described(Run(folder)) == expected
    (folder.path / "cache.npz").write_bytes(saved)
    path.write_bytes(whole[: len(whole) // 3])
    assert cache.restore(folder.path, RunData(folder.meta, "")) is None
