"""Metrics, checks, findings, verdicts and comparisons: pure functions of runs in memory."""
