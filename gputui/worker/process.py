"""The worker's entry point: reads a run's meta.json, opens the pipe, and reports any failure."""

import faulthandler
import os
import signal
import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import NoReturn

import msgspec

from gputui.config.run_config import Config
from gputui.probe.transport import failure
from gputui.probe.transport.sender import Sender
from gputui.protocol import variables
from gputui.protocol.facts import Facts
from gputui.protocol.stages import StageName
from gputui.worker import imports


class _Meta(msgspec.Struct):
    config: Config


class _Terminated(BaseException):
    """Unwinds the loop, so that the steps on their way are still sent."""


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated(number)


def run_and_exit(meta_path: str, *, warm_start: bool = False) -> NoReturn:
    code = _run(meta_path, warm_start)
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing down torch takes longer than some runs do, and everything has been sent.
    os._exit(code)


def _run(meta_path: str, warm_start: bool) -> int:
    faulthandler.enable()
    config = msgspec.json.decode(Path(meta_path).read_bytes(), type=_Meta).config
    if unmasked := os.environ.pop(variables.CONFIG, None):
        config = msgspec.json.decode(unmasked, type=Config)
    rank = int(os.environ["RANK"]) if config.nproc else 0
    # Without its recorder a preset has no purpose, and must not keep the GPU.
    sender = Sender(os.environ[variables.PIPE], rank, on_lost=lambda: os._exit(1))
    try:
        sender.facts(Facts(warm_start=warm_start))
        sender.stage(StageName.IMPORTING, "torch")
        imports.import_torch()
        from gputui.worker import job

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, _terminate)
        return job.run(config, sender)
    except _Terminated as terminated:
        sender.close()
        signal.signal(terminated.args[0], signal.SIG_DFL)
        signal.raise_signal(terminated.args[0])
        return 1
    except Exception as error:
        traceback.print_exc()
        sender.failure(failure.describe(error))
        return 1
    finally:
        sender.close()
