"""The public API for a workload of your own. docs/own-workloads.md has an example."""

from gputui.workloads.base import Training

__all__ = ["Training"]
