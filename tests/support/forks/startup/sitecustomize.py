"""Has a fork run this Python's program, if a server has made its imports. ../__init__.py says when.

Any other Python only collects its garbage less often.
"""

import atexit
import gc
import marshal
import os
import re
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

RUNS_GPUTUI = r"\Agputui\Z|run_module\('gputui(\.recorder)?'"
IMPORTS_TORCH = r"(import|from) (\w+, )*torch\b|torch\.distributed\.run|run_module\('gputui\.worker'"


def text_of(program):
    """The code, the module's name or the script. Empty if Python has an option that a fork would lack."""
    if program[0] in ("-c", "-m"):
        return program[1]
    with suppress(OSError), open(program[0], errors="replace") as script:
        return script.read()
    return ""


def server_for(program):
    streams = (sys.stdin, sys.stdout, sys.stderr)
    if not program or hasattr(sys, "is_a_fork") or any(not stream or stream.isatty() for stream in streams):
        return None
    text = text_of(program)
    if re.search(RUNS_GPUTUI, text):
        return os.environ.get("FORKS_OF_GPUTUI")
    if re.search(IMPORTS_TORCH, text):
        return os.environ.get("FORKS_FOR_TRIALS" if "GPUTUI_TRIAL" in os.environ else "FORKS_OF_TORCH")
    return None


def inherited_descriptors():
    numbers = []
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The listing's own is closed by now.
            if os.get_inheritable(number):
                numbers.append(number)
    return numbers


def run_in_a_fork(program, address):
    """Passes signals on to the fork, and ends as that does."""
    import signal
    import socket

    descriptors = inherited_descriptors()
    request = {
        "program": program,
        "orig_argv": sys.orig_argv,
        "path": sys.path,
        "environment": dict(os.environ),
        "cwd": os.getcwd(),
        "descriptors": descriptors,
        "encoding": sys.stdout.encoding,
        "is_unbuffered": sys.stdout.write_through,
    }
    keeper = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    keeper.connect(address)
    socket.send_fds(keeper, [marshal.dumps(request)], descriptors)
    for number in set(descriptors) - {0, 1, 2}:
        os.close(number)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: keeper.send(bytes([number])))
    code = int(keeper.recv(8))
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def run_the_next_sitecustomize():
    """The one that a test has written."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    if spec := PathFinder.find_spec("sitecustomize", later):
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


def collect_less_often():
    """Collecting takes two fifths of the time of a Python that imports torch and ends."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def main():
    program = sys.orig_argv[2:] if sys.orig_argv[1:2] == ["-u"] else sys.orig_argv[1:]
    if address := server_for(program):
        run_in_a_fork(program, address)
    collect_less_often()
    run_the_next_sitecustomize()


main()
