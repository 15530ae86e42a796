"""A run in memory. Nothing here reads a file."""
