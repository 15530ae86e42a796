"""Exports to trackers, each read back with the tracker's own library."""

import json
import math
import subprocess
import sys

import pytest

from gputui.runs.run import Run
from support.commands import gputui
from support.recordings import recording, rewriting


@pytest.fixture
def run(monkeypatch):
    for name, value in (
        ("WANDB_ERROR_REPORTING", "false"),
        ("WANDB_MODE", "offline"),
        ("MLFLOW_DISABLE_TELEMETRY", "true"),
    ):
        monkeypatch.setenv(name, value)
    return Run(recording(edit=rewriting("loss", lambda step, value: "nan" if step == 50 else value)))


def export(run, kind):
    done = gputui("export", run.meta.id, "--to", kind, "-o", "out")
    assert (done.returncode, done.stdout[:5]) == (0, "Wrote"), done.stderr


def assert_losses(run, by_step):
    assert sorted(by_step) == list(range(1, 51))
    assert [by_step[step] for step in range(1, 50)] == pytest.approx(list(run.lead.series["loss"].y[:49]))
    assert math.isnan(by_step[50])


def test_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    export(run, "tensorboard")
    export(run, "tensorboard")
    events = EventAccumulator("out").Reload()
    assert_losses(run, {event.step: event.value for event in events.Scalars("loss")})
    assert len(events.Scalars("loss")) == 50
    assert {"sdpo_jsd", "step_ms", "gpu/sm_pct"} <= set(events.Tags()["scalars"])


def test_mlflow(run, tmp_path):
    from mlflow import MlflowClient

    run.folder.profiles.mkdir()
    (run.folder.profiles / "torch.csv").write_text("name\n")
    export(run, "mlflow")
    client = MlflowClient(f"sqlite:///{tmp_path}/out/mlflow.db")
    (made,) = client.search_runs([client.get_experiment_by_name("gputui").experiment_id])
    assert_losses(run, {m.step: m.value for m in client.get_metric_history(made.info.run_id, "loss")})
    assert (made.data.params["lr"], made.info.status) == ("1e-5", "FAILED")
    assert [a.path for a in client.list_artifacts(made.info.run_id, "profiles")] == ["profiles/torch.csv"]


def test_mlflow_goes_on_in_a_new_experiment_once_the_user_has_deleted_the_old(run, tmp_path):
    from mlflow import MlflowClient

    (tmp_path / "out").mkdir()
    client = MlflowClient(f"sqlite:///{tmp_path}/out/mlflow.db")
    client.delete_experiment(client.create_experiment("gputui"))
    export(run, "mlflow")
    assert len(client.search_runs([client.get_experiment_by_name("gputui-2").experiment_id])) == 1
    assert client.get_experiment_by_name("gputui").lifecycle_stage == "deleted"


def test_wandb(run, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    export(run, "wandb")
    (file,) = tmp_path.glob("out/wandb/offline-run-*/*.wandb")
    rows = []
    for data in leveldb_records(file.read_bytes()):
        items = Record.FromString(data).history.item
        if items:
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    assert_losses(run, {row["_step"]: float(row["loss"]) for row in rows})


def leveldb_records(data):
    """After its header, a .wandb file is a LevelDB log: blocks of 32 KiB that hold parts of records."""
    at, record = 7, b""
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        size, part = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):
            yield record
            record = b""


@pytest.mark.parametrize("kind", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_extra_says_what_to_install(run, kind):
    code = f"import sys; sys.modules[{kind!r}] = None; from gputui.cli import main; main()"
    arguments = [sys.executable, "-c", code, "export", "last", "--to", kind]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert (done.returncode, f"pip install {kind}" in done.stderr) == (2, True)
