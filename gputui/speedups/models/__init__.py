"""The speed-ups that change how a model's calls run, one file each, and the wrapper that they share."""
