"""Timing steps and reading their values without waiting for the device. Presets use it too."""
