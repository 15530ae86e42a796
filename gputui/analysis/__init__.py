"""Summary, checks and verdict: pure functions of a run."""
