"""The profilers. None is imported until it is asked for. Presets use them too."""
