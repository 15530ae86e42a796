"""Finding, reading and validating presets. Nothing here imports torch."""
