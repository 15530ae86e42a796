"""Reading and hooking torch's objects without changing what they do, for the probe, speed-ups and presets."""
