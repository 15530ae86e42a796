"""Starting one of gputui's modules in a new process of this Python."""

import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def python_module(module: str, *, is_bare: bool = False) -> list[str]:
    """The command to run a module. Unlike `python -m`, a torch.py in the working folder shadows nothing.

    A bare one gets only the standard library, whatever the environment says, and starts sooner.
    """
    code = (
        f"import sys; sys.path = [p for p in sys.path if p] + [{str(PACKAGE.parent)!r}]; "
        f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, *(["-I", "-S"] if is_bare else []), "-c", code]
