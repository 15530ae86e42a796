"""The speed-ups, and the code that applies them to a script from outside. It needs no probe."""

NO_GPU = "it does not train on an NVIDIA GPU"
"""The reason that several give."""
