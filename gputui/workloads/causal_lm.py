"""Loading a causal language model with pretrained or random weights, and saying which it got."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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

_HUB_TIMEOUT_WITH_FALLBACK_S = 5
_HUB_TIMEOUT_S = 30


@dataclass(frozen=True)
class LoadedModel:
    model: "transformers.PreTrainedModel"
    tokenizer: "transformers.PreTrainedTokenizerBase | None"
    """It is None with random weights, and for a model that comes without one."""


@dataclass(frozen=True)
class Requirements:
    dtype: str
    tokens: int
    """The longest sequence that the model will see."""


class _HubUnavailable(Exception):
    """The hub did not deliver. The message says why."""


class _Unreadable(CannotRun):
    """The model's files are there, but transformers cannot load them."""


def load(name: str, weights: str, needs: Requirements, context: Context) -> LoadedModel:
    transformers.logging.disable_progress_bar()
    sender = context.sender
    sender.facts(Facts(transformers=transformers.__version__))
    sender.stage(StageName.LOADING, name)
    can_fall_back = weights == "auto" and name in ARCHITECTURES
    loaded = None
    if weights == "random":
        sender.notice(Topic.RANDOM_WEIGHTS, "The weights are random, as weights=random asks.")
    else:
        try:
            loaded = _pretrained(name, needs, context, can_fall_back)
        except _HubUnavailable as why:
            if not can_fall_back:
                raise CannotRun("model", f"Cannot load {name}: {why}.") from None
            sender.notice(
                Topic.RANDOM_WEIGHTS, f"The weights are random, as {name} could not be fetched: {why}."
            )
    if loaded and loaded.tokenizer is None:
        sender.notice(
            Topic.NO_TOKENIZER, "The model came without a tokenizer, so the text's bytes are its ids."
        )
    sender.stage(StageName.LOADING, name)
    loaded = loaded or _random(name, needs, context)
    # Dropout stays off, so that the same weights always give the same loss.
    loaded.model.to(context.device).eval()
    weight = next(loaded.model.parameters())
    dtype = dtype_name(weight.dtype)
    sender.facts(Facts(dtype=dtype, weights_dtype=dtype, weights_device=weight.device.type))
    return loaded


def _check_fits(config: "transformers.PretrainedConfig", needs: Requirements, context: Context) -> None:
    """Raises CannotRun if the model is too short or too large for the run.

    This comes before the weights are fetched or read, which can take long and fill the host's memory.
    """
    positions = getattr(config, "max_position_embeddings", None)
    if positions and needs.tokens > positions:
        raise CannotRun(
            "model", f"The model has {positions:,} positions, and this run needs {needs.tokens:,}."
        )
    with torch.device("meta"):
        meta_model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    size_gb = sum(weight.numel() for weight in meta_model.parameters()) * DTYPES[needs.dtype].itemsize / 1e9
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


def check_ids(model: "transformers.PreTrainedModel", ids: Tensor) -> None:
    """Raises CannotRun for an id outside the vocabulary. On a GPU that would be a bare device-side assert."""
    vocabulary = len(model.get_input_embeddings().weight)
    if (largest := int(ids.max())) >= vocabulary:
        raise CannotRun("model", f"The model has {vocabulary:,} tokens, and the text needs id {largest:,}.")


def _pretrained(name: str, needs: Requirements, context: Context, can_fall_back: bool) -> LoadedModel:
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
    context.sender.stage(StageName.ASKING_THE_HUB, name)
    if why := hub.refusal(name, _HUB_TIMEOUT_WITH_FALLBACK_S if can_fall_back else _HUB_TIMEOUT_S):
        if cached:
            return cached
        raise _HubUnavailable(why)
    with hub.reporting_download(name, context.sender):
        return _read(name, needs, context, local=False)


def _read(name: str, needs: Requirements, context: Context, *, local: bool) -> LoadedModel:
    options = {"local_files_only": local, "trust_remote_code": False}
    try:
        _check_fits(transformers.AutoConfig.from_pretrained(name, **options), needs, context)
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=DTYPES[needs.dtype], output_loading_info=True, **options
        )
    except Exception as error:  # Each file format and each version of transformers raises its own.
        if isinstance(error, CannotRun) or failure.is_out_of_memory(error):
            raise
        if not local and (why := hub.why_the_download_failed(error)):
            raise _HubUnavailable(why) from None
        # A built-in preset's model has weights. transformers takes a file that gets no answer to be missing.
        if not local and name in ARCHITECTURES and not hub.has_cached_weights(name):
            raise _HubUnavailable("its download broke off before the weights came") from None
        raise _Unreadable("model", f"Cannot load {name}: {one_line(error)}") from None
    context.sender.facts(Facts(weights="pretrained", missing_weights=sorted(info["missing_keys"])))
    return LoadedModel(model, _tokenizer(name, options))


def _tokenizer(name: str, options: dict[str, bool]) -> "transformers.PreTrainedTokenizerBase | None":
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        # Without its files, transformers 5 makes a tokenizer that has no vocabulary.
        return tokenizer if len(set(tokenizer.encode("one two three four five"))) >= 5 else None
    except Exception:
        return None


def _random(name: str, needs: Requirements, context: Context) -> LoadedModel:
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
        _check_fits(config, needs, context)
        with context.device:
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=DTYPES[needs.dtype], trust_remote_code=False
            )
    except (OSError, ValueError) as error:
        raise CannotRun("model", f"Cannot build {name}: {one_line(error)}") from None
    context.sender.facts(Facts(weights="random"))
    return LoadedModel(model, None)
