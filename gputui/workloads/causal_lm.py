"""Loading a causal language model with pretrained or random weights, and saying which it got."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Now, as in torch 2.6 importing it under the meta device fails.
import transformers
from torch import Tensor

from gputui.probe.transport import failure
from gputui.protocol import resources
from gputui.protocol.facts import Facts
from gputui.protocol.failures import one_line
from gputui.protocol.notices import Topic
from gputui.protocol.stages import StageName
from gputui.workloads import hub
from gputui.workloads.architectures import ARCHITECTURES
from gputui.workloads.base import DTYPES, CannotRun, Context, dtype_name

_PATIENCE_WITH_FALLBACK_S = 5
_PATIENCE_S = 30


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any
    """It is None with random weights, and for a model that comes without one."""


@dataclass(frozen=True)
class Needs:
    dtype: str
    tokens: int
    """The longest sequence that the model will see."""


class _Unavailable(Exception):
    """The hub did not deliver. The message says why."""


class _Unreadable(CannotRun):
    pass


def load(name: str, weights: str, needs: Needs, context: Context) -> Loaded:
    transformers.logging.disable_progress_bar()
    report = context.report
    report.facts(Facts(transformers=transformers.__version__))
    report.stage(StageName.LOADING, name)
    can_fall_back = weights == "auto" and name in ARCHITECTURES
    loaded = None
    if weights == "random":
        report.notice(Topic.RANDOM_WEIGHTS, "The weights are random, as weights=random asks.")
    else:
        try:
            loaded = _pretrained(name, needs, context, can_fall_back)
        except _Unavailable as why:
            if not can_fall_back:
                raise CannotRun("model", f"Cannot load {name}: {why}.") from None
            report.notice(
                Topic.RANDOM_WEIGHTS, f"The weights are random, as {name} could not be fetched: {why}."
            )
    if loaded and loaded.tokenizer is None:
        report.notice(
            Topic.NO_TOKENIZER, "The model came without a tokenizer, so the text's bytes are its ids."
        )
    report.stage(StageName.LOADING, name)
    loaded = loaded or _random(name, needs, context)
    # Dropout stays off, so that the same weights always give the same loss.
    loaded.model.to(context.device).eval()
    weight = next(loaded.model.parameters())
    dtype = dtype_name(weight.dtype)
    report.facts(Facts(dtype=dtype, weights_dtype=dtype, weights_device=weight.device.type))
    return loaded


def _check_room(config: Any, needs: Needs, context: Context) -> None:
    """Raises CannotRun if the model is too short or too large for the run.

    This comes before the weights are fetched or read, which can take long and fill the host's memory.
    """
    positions = getattr(config, "max_position_embeddings", None)
    if positions and needs.tokens > positions:
        raise CannotRun(
            "model", f"The model has {positions:,} positions, and this run needs {needs.tokens:,}."
        )
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    size_gb = sum(weight.numel() for weight in outline.parameters()) * DTYPES[needs.dtype].itemsize / 1e9
    on_gpu = context.device.type == "cuda"
    room_gb = (_free_bytes(context.device) if on_gpu else resources.ram_bytes()) / 1e9
    if size_gb > room_gb:
        room = f"the card has {room_gb:.1f} GB free" if on_gpu else f"the machine has {room_gb:.1f} GB of RAM"
        raise CannotRun(
            "oom", f"the model's weights alone take {size_gb:,.1f} GB in {needs.dtype}, and {room}"
        )


def _free_bytes(device: torch.device) -> int:
    free_bytes = torch.cuda.mem_get_info(device)[0]
    if getattr(torch.cuda.get_device_properties(device), "is_integrated", False):
        # A GB10 or a Jetson shares the host's RAM, and CUDA counts the page cache as taken.
        return max(free_bytes, resources.spare_ram_bytes())
    return free_bytes


def check_ids(model: Any, ids: Tensor) -> None:
    """Raises CannotRun for an id outside the vocabulary. On a GPU that would be a bare device-side assert."""
    vocabulary = len(model.get_input_embeddings().weight)
    if (largest := int(ids.max())) >= vocabulary:
        raise CannotRun("model", f"The model has {vocabulary:,} tokens, and the text needs id {largest:,}.")


def _pretrained(name: str, needs: Needs, context: Context, can_fall_back: bool) -> Loaded:
    folder = Path(os.path.expanduser(name))
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise CannotRun("model", f"Cannot load {name}: the folder has no config.json.")
        return _read(str(folder), needs, context, local=True)
    if name.startswith(("/", ".", "~")):
        raise CannotRun("model", f"Cannot load {name}: there is no such folder.")
    cached = None
    # By its folder: given a name, transformers can ask the hub for half a minute even when told not to.
    if snapshot := hub.cached_folder(name):
        with suppress(_Unreadable):  # The download was cut short, and is taken up again below.
            cached = _read(snapshot, needs, context, local=True)
    if cached and cached.tokenizer:
        return cached
    context.report.stage(StageName.ASKING_THE_HUB, name)
    if why := hub.refusal(name, _PATIENCE_WITH_FALLBACK_S if can_fall_back else _PATIENCE_S):
        if cached:
            return cached
        raise _Unavailable(why)
    with hub.reporting_download(name, context.report):
        return _read(name, needs, context, local=False)


def _read(name: str, needs: Needs, context: Context, *, local: bool) -> Loaded:
    options = {"local_files_only": local, "trust_remote_code": False}
    try:
        _check_room(transformers.AutoConfig.from_pretrained(name, **options), needs, context)
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=DTYPES[needs.dtype], output_loading_info=True, **options
        )
    except Exception as error:  # Each file format and each version of transformers raises its own.
        if isinstance(error, CannotRun) or failure.is_out_of_memory(error):
            raise
        if not local and hasattr(refused := error.__cause__ or error, "response"):
            raise _Unavailable(hub.explain(refused)) from None
        raise _Unreadable("model", f"Cannot load {name}: {one_line(error)}") from None
    context.report.facts(Facts(weights="pretrained", missing_weights=sorted(info["missing_keys"])))
    return Loaded(model, _tokenizer(name, options))


def _tokenizer(name: str, options: dict[str, bool]) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        # Without its files, transformers 5 makes a tokenizer that has no vocabulary.
        return tokenizer if len(set(tokenizer.encode("one two three four five"))) >= 5 else None
    except Exception:
        return None


def _random(name: str, needs: Needs, context: Context) -> Loaded:
    folder = Path(os.path.expanduser(name))
    if name not in ARCHITECTURES and not (folder / "config.json").is_file():
        raise CannotRun(
            "model",
            f"Cannot build {name} with random weights: name a folder that has a config.json, "
            f"or one of {', '.join(ARCHITECTURES)}.",
        )
    try:
        if name in ARCHITECTURES:
            config = transformers.AutoConfig.for_model(**ARCHITECTURES[name])
        else:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _check_room(config, needs, context)
        with context.device:
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=DTYPES[needs.dtype], trust_remote_code=False
            )
    except (OSError, ValueError) as error:
        raise CannotRun("model", f"Cannot build {name}: {one_line(error)}") from None
    context.report.facts(Facts(weights="random"))
    return Loaded(model, None)
