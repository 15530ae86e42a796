"""MLflow. Its `log_metric` and `log_metrics` both go through the client."""

from __future__ import annotations

from contextlib import suppress
from types import ModuleType

from gputui.probe.integrations.base import Probe
from gputui.protocol.reporters import Reporter
from gputui.torch_tools.patching import HookedCall


def hook(probe: Probe, module: ModuleType) -> None:
    def take(name: str, value: object) -> None:
        with suppress(ValueError):  # MLflow takes a number that is written as text.
            probe.take(Reporter.MLFLOW, {name: float(value) if isinstance(value, str) else value})

    def take_one(call: HookedCall) -> None:
        take(str(call.argument(2, "key")), call.argument(3, "value"))

    def take_batch(call: HookedCall) -> None:
        """A metric comes once for each model that it is linked to. MLflow's monitor logs under system/."""
        if isinstance(metrics := call.argument(2, "metrics"), (list, tuple)):
            for (name, _), value in {(metric.key, metric.step): metric.value for metric in metrics}.items():
                if not name.startswith("system/"):
                    take(name, value)

    probe.mute(module.MlflowClient, "log_metric")
    probe.patches.listen(module.MlflowClient, "log_metric", before=take_one)
    probe.patches.listen(module.MlflowClient, "log_batch", after=take_batch)
