"""A terminal dashboard for people who train on GPUs."""

__version__ = "0.1.0"
