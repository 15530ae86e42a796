"""Reading the names of speed-ups from the command line."""

from gputui.errors import UsageError, suggest
from gputui.protocol.speedups import SpeedUp, in_order


def parse(text: str, option: str) -> list[SpeedUp]:
    """Takes names with commas between. `option` is named in an error."""
    names, known = [name.strip() for name in text.split(",") if name.strip()], [str(one) for one in SpeedUp]
    if not names:
        raise UsageError(f"{option} needs at least one of: {', '.join(known)}.")
    for name in names:
        if name not in known:
            raise UsageError(f"{option}: there is no speed-up '{name}'. {suggest(name, known)}")
    return in_order(names)
