"""Stopping a job: what asks for it, which processes get which signal, and in what order."""
