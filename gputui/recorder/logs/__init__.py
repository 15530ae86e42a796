"""Reading training logs and metrics files."""
