"""The few environment variables that a run stores, so that it runs again on the same cards."""

import os
from collections.abc import Mapping

STORED = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "NVIDIA_TF32_OVERRIDE",
    "PYTHONHASHSEED",
    "WANDB_MODE",
)
"""None of them can hold a secret, or make a process load other code."""


def to_store(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in STORED if name in environment}


def restored(stored: Mapping[str, str] | None) -> dict[str, str]:
    """This process's environment, with each of the stored variables set or unset as it was for a run."""
    if stored is None:
        return dict(os.environ)
    return {name: value for name, value in os.environ.items() if name not in STORED} | to_store(stored)
