"""The speed-ups, one file each, and the code that applies them to a script from outside. It needs no probe.

Each file has three functions, which all take its kind of target:

- `why_not` gives the reason why it does not apply, or None if it does.
- `apply` applies it.
- `by_hand` gives the lines that do the same. `{name}` in them stands for the script's name for the target.
  A loader's lines depend on more, so `workers` has `arguments` and `notes` in its place.
"""

NO_GPU = "it does not train on an NVIDIA GPU"
"""The reason that several give."""
