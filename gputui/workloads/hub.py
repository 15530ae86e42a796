"""Whether the Hugging Face hub will give us a model, and how far its download has come."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub

from gputui.probe.transport.sender import Sender
from gputui.protocol.failures import one_line
from gputui.protocol.stages import StageName

_PROGRESS_INTERVAL_S = 0.3


def cached_folder(name: str) -> str | None:
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except ValueError:
        return None
    return str(Path(config).parent) if isinstance(config, str) else None


def has_cached_weights(name: str) -> bool:
    folder = cached_folder(name)
    return folder is not None and any(Path(folder).glob("*.safetensors"))


def refusal(name: str, patience_s: float) -> str | None:
    """Why the hub will not serve a model, or None if it will."""
    answers: list[str | None] = []

    def ask() -> None:
        try:
            _size_bytes(name, "config.json", patience_s)
            answers.append(None)
        except Exception as error:  # The types depend on the hub client's version and its HTTP library.
            answers.append(_explain(error) or "the hub cannot be reached")

    # The client's own timeout covers neither name lookup nor its retries.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(patience_s)
    return answers[0] if answers else f"the hub did not answer within {patience_s:g} s"


def why_the_download_failed(error: BaseException | None) -> str | None:
    """None if the error is not the download's.

    Its type differs with the client, its HTTP library and the fault, so it is known by where it was raised.
    """
    while error:
        files = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(file.startswith("huggingface_hub.") and file.endswith("download") for file in files):
            return _explain(error) or f"its download broke off with {one_line(error).rstrip('.')}"
        error = error.__cause__ or error.__context__
    return None


def _explain(error: BaseException) -> str | None:
    kind = type(error).__name__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if kind == "OfflineModeIsEnabled":
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if kind == "HFValidationError":
        return "that is neither a folder nor a valid name on the hub"
    if kind == "GatedRepoError":
        return "it is gated: accept its terms on the hub, then run `hf auth login`"
    if status in (401, 404):
        return "the hub has no such model, or it is private"
    return f"the hub refused it (HTTP {status})" if status else None


@contextmanager
def reporting_download(name: str, sender: Sender) -> Iterator[None]:
    """Reports a download's progress by the growth of the cache, which works for every hub client."""
    blobs = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")
    finished = threading.Event()

    def watch() -> None:
        total_bytes = None
        with suppress(Exception):  # A model in several shards has no such file, and then no total.
            total_bytes = _size_bytes(name, "model.safetensors", 5)
        while not finished.wait(_PROGRESS_INTERVAL_S):
            with suppress(OSError):  # A file is renamed when it is complete.
                done_bytes = sum(blob.stat().st_size for blob in blobs.iterdir())
                sender.downloading(name, done_bytes, total_bytes)

    sender.stage(StageName.DOWNLOADING, name)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _size_bytes(name: str, filename: str, timeout_s: float) -> int | None:
    url = huggingface_hub.hf_hub_url(name, filename)
    size: int | None = huggingface_hub.get_hf_file_metadata(url, timeout=timeout_s).size
    return size
