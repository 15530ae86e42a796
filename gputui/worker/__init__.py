"""The process that runs a preset: its device, its loop and its engines."""
