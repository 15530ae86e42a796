"""The recorder's process. Its arguments: the run's folder, the node, and one or two inherited descriptors."""

import sys
import tempfile
from pathlib import Path

from gputui.recorder.recorder import Recorder
from gputui.recorder.sources import job, log
from gputui.runs.folder import RunFolder


def main() -> None:
    folder = RunFolder(Path(sys.argv[1]))
    node, heartbeat, *lifeline = map(int, sys.argv[2:])
    source = job if folder.meta.config.traits.runs_here else log
    with tempfile.TemporaryDirectory(prefix="gputui-") as scratch:
        recorder = Recorder(folder, node, heartbeat, next(iter(lifeline), None), Path(scratch))
        source.record(recorder)
        recorder.journal.close()
        if node == 0 and folder.meta_path.exists():
            recorder.wait_for_other_nodes()
            _write_verdict(folder)
    folder.heartbeat_path(node).unlink(missing_ok=True)


def _write_verdict(folder: RunFolder) -> None:
    from gputui.analysis.judge import judge
    from gputui.runs.run import Run

    run = Run(folder)
    if run.ended:
        folder.write_verdict(judge(run))


if __name__ == "__main__":
    main()
