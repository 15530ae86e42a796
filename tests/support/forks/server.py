"""A fork server. Its arguments are its name and its socket's descriptor, and it ends when its stdin closes.

Nothing here may touch a GPU: CUDA cannot be used in a fork of a process that has.
"""

import atexit
import ctypes
import fcntl
import gc
import io
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import types
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec

MOST_BYTES = 200_000
MOST_DESCRIPTORS = 32


def import_gputui():
    """The command line and the recorder, apart from NVML, which tests replace through PYTHONPATH."""
    import gputui

    for package in ("cli", "recorder", "runs", "analysis", "report", "trials", "logs"):
        for module in pkgutil.walk_packages([f"{gputui.__path__[0]}/{package}"], f"gputui.{package}."):
            if not module.name.endswith("__main__"):
                import_module(module.name)
    assert not {"pynvml", "torch"} & set(sys.modules)


def import_torch():
    import torch._dynamo  # Every optimizer imports it.
    import torch.distributed.launcher.api  # noqa: F401


def import_libraries():
    import lightning  # noqa: F401
    from transformers import Trainer  # noqa: F401


IMPORTS = {"gputui": [import_gputui], "torch": [import_torch], "libraries": [import_torch, import_libraries]}


def serve(listener):
    """Forks a keeper for each Python that connects. It returns only in a keeper, with the connection."""
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            return connection
        connection.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def keep_a_fork(connection):
    """Forks again, and reports that fork's exit code. It returns only in the fork, with the request."""
    data, descriptors, _, _ = socket.recv_fds(connection, MOST_BYTES, MOST_DESCRIPTORS)
    if not data:
        os._exit(0)
    if not (fork := os.fork()):
        connection.close()
        os.setsid()
        return marshal.loads(data), descriptors
    for number in (0, 1, *descriptors):
        os.close(number)

    def report_its_end():
        code = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        with suppress(OSError):
            connection.send(b"%d" % code)

    reporter = threading.Thread(target=report_its_end)
    reporter.start()
    with suppress(OSError):
        while signal_number := connection.recv(1):
            os.kill(fork, signal_number[0])
    # The Python that asked has ended, and nothing else knows of the fork or of its children.
    with suppress(ProcessLookupError):
        os.killpg(fork, signal.SIGKILL)
    reporter.join()
    os._exit(0)


def take_over(request, descriptors):
    """Gives this process what the Python that asked had from its parent."""
    numbers = request["descriptors"]
    out_of_the_way = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    open_streams(request["encoding"], request["is_unbuffered"])
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.orig_argv, sys.path[:] = request["orig_argv"], request["path"]
    sys.path_importer_cache.clear()
    tempfile.tempdir = None
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def open_streams(encoding, is_unbuffered):
    def writer(number, **options):
        file = open(number, "wb", buffering=0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
        return io.TextIOWrapper(file, encoding, write_through=is_unbuffered, **options)

    sys.stdin = sys.__stdin__ = open(0, encoding=encoding, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = writer(1)
    sys.stderr = sys.__stderr__ = writer(2, errors="backslashreplace", line_buffering=True)


class ImportsAgain:
    """Makes `import torch` go through the import system once more, which is where the probe waits for it."""

    def __init__(self):
        self._torch = sys.modules.pop("torch")
        self._spec = self._torch.__spec__

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self) if name == "torch" else None

    def create_module(self, spec):
        return self._torch

    def exec_module(self, torch):
        sys.meta_path.remove(self)
        torch.__spec__ = self._spec
        torch.default_generator.seed()


def start_up():
    """What a new Python does before its program: under `gputui run`, sitecustomize is the probe's."""
    has_torch = "torch" in sys.modules
    if has_torch:
        sys.meta_path.insert(0, ImportsAgain())
    sys.is_a_fork = True
    sys.modules.pop("sitecustomize", None)
    import_module("sitecustomize")
    if has_torch:
        import_module("torch")


def run(program):
    """Does what `python PROGRAM...` does."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if program[0] == "-c":
        sys.argv = ["-c", *program[2:]]
        sys.path.insert(0, "")
        exec(program[1], vars(main))
    elif program[0] == "-m":
        sys.argv = program[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, main.__file__ = program, os.path.abspath(program[0])
        sys.path.insert(0, os.path.dirname(os.path.realpath(program[0])))
        with open(program[0], "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


def make_the_imports(server):
    """A fork never collects these modules or takes them apart, as it would have to copy their every page."""
    earlier, modules = set(sys.modules), {}
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))

    @atexit.register  # Before the imports, so that it runs after all other exit functions.
    def hide_the_modules():
        for name in modules:
            sys.modules.pop(name, None)

    gc.disable()
    for import_some in IMPORTS[server]:
        import_some()
    modules.update({name: module for name, module in sys.modules.items() if name not in earlier})
    gc.freeze()
    gc.enable()


def skip_the_destructors():
    """Those of C++, for the same reason. C runs exit functions last first, so later ones still run."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc.__cxa_atexit(libc.fflush, None, None)


def main():
    make_the_imports(sys.argv[1])
    skip_the_destructors()
    if "torch" in sys.modules:
        from gputui.worker import forking

        forking.check_safe()
    request, descriptors = keep_a_fork(serve(socket.socket(fileno=int(sys.argv[2]))))
    take_over(request, descriptors)
    start_up()
    run(request["program"])


main()
