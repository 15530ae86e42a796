"""MLflow. Its `log_metric` and `log_metrics` both go through the client."""

from __future__ import annotations

from contextlib import suppress
from types import ModuleType
from typing import Any

from gputui.probe import logged, output
from gputui.probe.patches import attempt, wrap
from gputui.protocol.reporters import Reporter


def hook(module: ModuleType) -> None:
    wrap(module.MlflowClient, "log_metric", _log_metric)
    wrap(module.MlflowClient, "log_batch", _log_batch)


def _log_metric(original: Any) -> Any:
    def log_metric(self: Any, *arguments: Any, **options: Any) -> Any:
        given = {**options, **dict(zip(("run_id", "key", "value"), arguments))}
        attempt(_take, str(given.get("key")), given.get("value"))
        with output.passing_on():
            return original(self, *arguments, **options)

    return log_metric


def _log_batch(original: Any) -> Any:
    def log_batch(self: Any, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        attempt(_take_batch, arguments[1] if len(arguments) > 1 else options.get("metrics"))
        return result

    return log_batch


def _take(name: str, value: Any) -> None:
    with suppress(ValueError):  # MLflow takes a number that is written as text.
        logged.take(Reporter.MLFLOW, {name: float(value) if isinstance(value, str) else value})


def _take_batch(metrics: Any) -> None:
    """A metric comes once for each model that it is linked to. MLflow's own monitor logs under system/."""
    if isinstance(metrics, (list, tuple)):
        for (name, _), value in {(one.key, one.step): one.value for one in metrics}.items():
            if not name.startswith("system/"):
                _take(name, value)
