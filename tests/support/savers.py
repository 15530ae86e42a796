"""Watching scripts/saver.py save."""

from pathlib import Path

import psutil

from support.processes import wait_for


def ready(rank=""):
    """The saver's process, once it trains."""
    path = Path(f"ready{rank}")
    return psutil.Process(int(wait_for(lambda: path.exists() and path.read_text())))


def checkpoint(rank=""):
    path = Path(f"checkpoint{rank}")
    return path.read_text().splitlines() if path.exists() else []


def let_it_finish():
    Path("finish").touch()
