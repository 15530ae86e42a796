"""A run for TensorBoard, MLflow or Weights & Biases, through their own libraries."""

import importlib
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gputui.analysis.compare import settings
from gputui.analysis.verdict import Verdict
from gputui.errors import UsageError
from gputui.protocol.series import GpuSeries, StepSeries
from gputui.report.export.table import step_table
from gputui.report.views import source
from gputui.runs.run import Run

_PROJECT = "gputui"
_MLFLOW_BATCH = 1000
_GPU_READINGS = (
    GpuSeries.BUSY_PCT,
    GpuSeries.SM_PCT,
    GpuSeries.TENSOR_PCT,
    GpuSeries.POWER_W,
    GpuSeries.TEMPERATURE_C,
    GpuSeries.CLOCK_MHZ,
)

Send = Callable[[Run, Verdict, str | None], str]
"""Sends a run to a folder or an address, and returns a sentence that says where it went."""


class _Row(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


def to_tensorboard(run: Run, verdict: Verdict, target: str | None) -> str:
    writers = _library("tensorboard", "tensorboard.summary.writer.event_file_writer")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary

    folder = Path(target or f"gputui-{verdict.id}")
    suffix = f".gputui-{run.folder.path.name}"
    for earlier in [path for path in folder.glob("events.out.tfevents.*") if path.name.endswith(suffix)]:
        earlier.unlink()
    writer = writers.EventFileWriter(str(folder), max_queue_size=10_000, filename_suffix=suffix)
    if facts := source.facts(verdict, in_full=True):
        text = _tensorboard_text(
            "".join(f"    {label}: {' '.join(value.splitlines())}\n" for label, value in facts)
        )
        writer.add_event(Event(wall_time=verdict.created, summary=Summary(value=[text])))
    for row in _rows(run):
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.values.items()]
        writer.add_event(Event(wall_time=row.time, step=row.step, summary=Summary(value=values)))
    writer.close()
    return f"Wrote {folder}. See it with `tensorboard --logdir {folder}`."


def to_mlflow(run: Run, verdict: Verdict, target: str | None) -> str:
    """Makes an MLflow run. `target` is a tracking URI, or a folder for a store of its own."""
    mlflow = _library("mlflow", "mlflow")
    from mlflow.entities import Metric, Param

    artifacts = None
    if target and not re.match(r"\w+:|databricks$", target):
        folder = Path(target).absolute()
        if re.search("[?%]", str(folder)):
            raise UsageError(f"MLflow cannot keep a store in {folder}, as its path has a ? or a %.")
        folder.mkdir(parents=True, exist_ok=True)
        target, artifacts = f"sqlite:///{folder / 'mlflow.db'}", (folder / "artifacts").as_uri()
    client = mlflow.MlflowClient(target)
    name, experiment = _mlflow_experiment(client, artifacts)
    tags = {"gputui.id": verdict.id, "gputui.status": verdict.status, "mlflow.note.content": verdict.headline}
    run_id = client.create_run(experiment, int(1000 * verdict.created), tags, verdict.name).info.run_id
    for key, value in _settings(verdict).items():
        client.log_batch(run_id, params=[Param(_mlflow_key(key), value[:500])])
    last = _Row(
        verdict.metrics.steps,
        run.latest_t,
        {f"summary/{k}": value for k, value in verdict.metrics.numbers().items()},
    )
    metrics = (
        Metric(_mlflow_key(name), value, int(1000 * row.time), row.step)
        for rows in (_rows(run), [last])
        for row in rows
        for name, value in row.values.items()
    )
    while batch := list(islice(metrics, _MLFLOW_BATCH)):
        client.log_batch(run_id, metrics=batch)
    for path in sorted(run.folder.profiles.glob("*.csv")):
        client.log_artifact(run_id, str(path), "profiles")
    ending = {"passed": "FINISHED", "unchecked": "FINISHED", "running": "RUNNING", "stopped": "KILLED"}
    client.set_terminated(run_id, ending.get(verdict.status, "FAILED"), int(1000 * run.latest_t))
    return f"Wrote run {run_id} of the experiment {name} to {client.tracking_uri}."


def to_wandb(run: Run, verdict: Verdict, target: str | None) -> str:
    """Makes a wandb run, offline in the `target` folder. Without one, wandb's own settings decide."""
    wandb = _library("wandb", "wandb")
    if target:
        Path(target).mkdir(parents=True, exist_ok=True)
    # Left alone, wandb would record this process and this machine as if they had trained.
    quiet = wandb.Settings(
        console="off", silent=True, disable_git=True, x_disable_stats=True, x_disable_meta=True
    )
    options = {"dir": target, "mode": "offline"} if target else {}
    project = os.environ.get("WANDB_PROJECT", _PROJECT)
    made = wandb.init(
        project=project,
        name=verdict.name,
        notes=verdict.headline,
        config=_settings(verdict),
        settings=quiet,
        **options,
    )
    for row in _rows(run):
        made.log(row.values, step=row.step)
    made.summary.update(verdict.metrics.numbers() | {"status": verdict.status})
    where = f"{Path(made.dir).parent}. Upload it with `wandb sync`" if made.offline else made.url
    made.finish(exit_code=verdict.exit_code)
    return f"Wrote {where}."


def send_with(send: Send, kind: str, run: Run, target: str | None) -> str:
    """Calls one of the functions above, and turns whatever its library raises into a UsageError."""
    try:
        return send(run, run.verdict(), target)
    except UsageError:
        raise
    except Exception as error:  # Each library has errors of its own, for a bad address, login or folder.
        why = (str(error).strip() or repr(error)).splitlines()[0][:300]
        raise UsageError(f"The export to {kind} failed: {why}") from None


def _library(extra: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(f"That needs the {extra} extra: `pip install {extra}`.") from None


def _tensorboard_text(markdown: str) -> Any:
    """A value for TensorBoard's Text tab."""
    from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
    from tensorboard.compat.proto.tensor_pb2 import TensorProto

    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    tensor = TensorProto(dtype="DT_STRING", string_val=[markdown.encode()])
    return Summary.Value(tag="gputui/source", metadata=metadata, tensor=tensor)


def _rows(run: Run) -> Iterator[_Row]:
    """Rank 0's steps. A reading of its GPU goes with the first step that ended after it."""
    card, ends = run.card_of(run.lead), run.lead.series[StepSeries.TIME]
    readings: dict[int, dict[str, float]] = {}
    if card and len(ends):
        for name in _GPU_READINGS:
            times, values = card.series[name].between(ends.y[0], ends.y[-1])
            steps = ends.x[np.searchsorted(ends.y, times).clip(max=len(ends) - 1)]
            for step, value in zip(steps.tolist(), values.tolist(), strict=True):
                readings.setdefault(int(step), {})[f"gpu/{name}"] = value
    moment = run.meta.created
    for step, row in step_table(run):
        moment = row.pop(StepSeries.TIME, moment)
        yield _Row(step, moment, row | readings.get(step, {}))


def _settings(verdict: Verdict) -> dict[str, str]:
    asked = {"preset": verdict.config.title} | settings.settings_of(verdict.config, verdict.environment)
    # A parameter may have one of the source's names, and keeps it.
    return asked | {
        label: value for label, value in source.facts(verdict, in_full=True) if label not in asked
    }


def _mlflow_experiment(client: Any, artifacts: str | None) -> tuple[str, str]:
    """The experiment's name and id. A deleted one keeps its name, and restoring it brings back its runs."""
    name, number = _PROJECT, 1
    while (known := client.get_experiment_by_name(name)) and known.lifecycle_stage != "active":
        number += 1
        name = f"{_PROJECT}-{number}"
    return name, str(known.experiment_id if known else client.create_experiment(name, artifacts))


def _mlflow_key(name: str) -> str:
    """A name that MLflow accepts. It refuses most punctuation, and what a path would resolve away."""
    return re.sub(r"[^\w./ -]|\.{2,}|^[./]|/[./]|/$", "_", name)[:250] or "_"
