"""Comparing and ranking runs, and telling whether they did the same work."""
