"""torch allows one profiler at a time, and the script's own always comes first."""


class Turns:
    scripts = False
    """Whether the script's profiler is warming up or recording."""
    ours_is_starting = False
