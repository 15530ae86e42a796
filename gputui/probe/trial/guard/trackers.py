"""Keeping a trial out of wandb and MLflow, whatever mode or address the script gives them."""

from __future__ import annotations

import functools
import os
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from gputui.after_import import after_import


def redirect(folder: str) -> None:
    """Patches each tracker once it has been imported. MLflow gets a store in `folder`."""
    after_import("wandb", _disable_wandb)
    after_import("mlflow.tracking._tracking_service.registry", functools.partial(_move_mlflows_runs, folder))
    after_import("mlflow.tracking._model_registry.registry", functools.partial(_move_mlflows_models, folder))


def _disable_wandb(module: ModuleType) -> None:
    original = getattr(module, "init", None)
    if original is None:  # It is a folder of logs that has this name.
        return

    @functools.wraps(original)
    def init(*arguments: Any, **options: Any) -> Any:
        return original(*arguments, **{**options, "mode": "disabled"})

    vars(module)["init"] = init


def _mlflow_address(folder: str) -> str:
    os.makedirs(folder, exist_ok=True)
    return f"sqlite:///{folder}/runs.db" if find_spec("alembic") else f"file://{folder}/runs"


def _move_mlflows_runs(folder: str, module: ModuleType) -> None:
    original = module.TrackingStoreRegistry.get_store

    def get_store(self: object, store_uri: object = None, artifact_uri: object = None) -> Any:
        return original(self, _mlflow_address(folder), f"{folder}/artifacts")

    module.TrackingStoreRegistry.get_store = get_store


def _move_mlflows_models(folder: str, module: ModuleType) -> None:
    original = module.ModelRegistryStoreRegistry.get_store

    def get_store(self: object, store_uri: object = None, tracking_uri: object = None) -> Any:
        return original(self, _mlflow_address(folder), _mlflow_address(folder))

    module.ModelRegistryStoreRegistry.get_store = get_store
