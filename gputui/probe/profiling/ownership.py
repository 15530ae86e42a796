"""torch allows one profiler at a time, and the script's own always comes first."""


class TorchProfiler:
    """Who is using torch's profiler."""

    held_by_script = False
    """Whether the script's profiler is warming up or recording."""
    ours_is_starting = False
