"""The recorder's process. Its arguments: the run's folder, the node, and one or two inherited descriptors."""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

from gputui.recorder.job.forked_worker import request_fork
from gputui.recorder.job.streams import JobOutput
from gputui.recorder.pipe import ScratchFolder
from gputui.runs.folder import RunFolder


def main() -> None:
    folder = RunFolder(Path(sys.argv[1]))
    node, heartbeat, *lifeline = map(int, sys.argv[2:])
    folder.hold(node)
    scratch = ScratchFolder()
    try:
        output = JobOutput(folder, node) if folder.meta.config.traits.runs_here else None
        fork_socket = request_fork(folder, scratch.pipe.path, output.descriptor) if output else None
        # After the request, so that the worker starts meanwhile.
        from gputui.recorder.recorder import Recorder

        recorder = Recorder(folder, node, heartbeat, next(iter(lifeline), None), scratch)
        recorder.fork_socket = fork_socket
        recorder.output = output
        _source_of(folder).record(recorder)
        recorder.journal.close()
        if folder.meta_path.exists():
            recorder.wait_for_other_nodes()
            # Node 0 writes it, unless another node has outlasted its patience.
            if node == 0 or not folder.is_live(apart_from=node):
                _write_verdict(folder)
    finally:
        scratch.remove()
    folder.release(node, heartbeat)


def _source_of(folder: RunFolder) -> ModuleType:
    """Imports only the one that the run needs, as the others would have a job wait for numpy."""
    traits = folder.meta.config.traits
    if traits.is_attached:
        return import_module("gputui.recorder.sources.process")
    return import_module("gputui.recorder.sources.job" if traits.runs_here else "gputui.recorder.sources.log")


def _write_verdict(folder: RunFolder) -> None:
    from gputui.analysis.judge import judge
    from gputui.runs.run import Run

    run = Run(folder)
    if run.ended:
        with suppress(OSError):  # With no room for it, a reader judges the events again.
            folder.write_verdict(judge(run))


if __name__ == "__main__":
    main()
