"""The advice that a verdict gives after a crash, a NaN or an out-of-memory error."""

import re

from gputui import events
from gputui.analysis.metrics.memory import split_gb
from gputui.data.run import RunData
from gputui.protocol.deaths import Death
from gputui.protocol.mistakes import NanPlace
from gputui.units import percent, quantity

_FOR_A_SIGNAL = {
    "SIGKILL": "Look for the OOM killer in `dmesg`. If it is there, ask for more RAM or lower num_workers.",
    "SIGSEGV": "Set PYTHONFAULTHANDLER=1 to get the line, and check that compiled extensions match this "
    "torch.",
    "SIGABRT": "Read the output above the abort. With several ranks, NCCL_DEBUG=WARN says more.",
    "SIGBUS": "Enlarge /dev/shm, and check that no mapped file was changed or lost.",
    "SIGTERM": "Find out what sent it, and save a checkpoint on SIGTERM.",
}
_FOR_A_NAN: dict[NanPlace, str] = {
    "input": "Check the data: a missing value, a corrupt sample, or a division by a spread of 0.",
    "forward": "Look there for a logarithm, a root or a division at 0, or for an overflow. If the values had "
    "been growing, lower the learning rate; in fp16, try bf16.",
    "loss": "Use the form of the loss that takes logits, add an epsilon, and check for a batch with no "
    "labels.",
    "backward": "The result there is finite but its derivative is not, as for sqrt, log or acos at the edge "
    "of their range, also behind torch.where. Clamp the input, or add an epsilon.",
    "update": "Lower the learning rate, and keep the weights and the optimizer's state in fp32: in fp16, "
    "Adam's epsilon rounds to 0.",
}
_FOR_A_PART = {
    "weights": "Load the model in bf16 or quantized, or shard it over several cards with FSDP.",
    "gradients": "Train fewer weights, as with LoRA, or shard the gradients with FSDP or ZeRO.",
    "optimizer": "Use an optimizer with less state, such as 8-bit Adam or Adafactor, train fewer weights, as "
    "with LoRA, or shard the state with ZeRO.",
    "activations": "Lower the batch size or the sequence length and accumulate gradients, or use activation "
    "checkpointing or bf16.",
    "cached": "It is in pieces that are too small to use. Set "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
}
_LARGEST = {
    "weights": "The weights take",
    "gradients": "The gradients take",
    "optimizer": "The optimizer's state takes",
    "activations": "Activations take",
    "cached": "torch's cache takes",
}
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}


def for_failure(run: RunData, failure: events.Failure, death: Death | None) -> str | None:
    if death is None:
        return _FOR_A_SIGNAL.get(failure.message) if failure.kind == "signal" else None
    if death.name == "card_memory":
        return _for_a_full_card(run, failure) or death.advice
    return death.advice


def for_nan(run: RunData, origin: events.Origin | None) -> str:
    if origin:
        return _FOR_A_NAN[origin.where]
    usual = "The usual causes are a learning rate that is too high, an overflow in fp16, and a bad sample."
    if run.config.profile.kind == "nan":
        return f"The profile did not see where it arose. {usual}"
    if not run.traits.can_trace_nan:
        return "Try bf16 or fp32 in place of fp16. If it stays, test the card with the preset gpu-check."
    again = "Run it again with" if run.traits.runs_here else "Run the job under `gputui run` with"
    return f"{again} --profile nan, which finds the module and the line. {usual}"


def _for_a_full_card(run: RunData, failure: events.Failure) -> str | None:
    text = failure.stack or failure.message
    if others := _others_share(text):
        share = percent(100 * others)
        return f"Other processes hold {share} of the card. Find them with nvidia-smi, or take another card."
    snapshot = run.oom_snapshots.get(failure.rank)
    split = split_gb(run) if snapshot else None
    if not (snapshot and split):
        unused, used = _gib(r"{} is reserved by PyTorch but", text), _gib(r"{} is allocated by PyTorch", text)
        if unused and used and unused > max(0.25 * used, _gib(r"allocate {}", text) or 0):
            return f"torch's cache takes {quantity(unused * 2**30 / 1e9, 'GB')}. {_FOR_A_PART['cached']}"
        return None
    part = max(split, key=split.__getitem__)
    if snapshot.asked_gb > split[part] and snapshot.asked_gb > sum(split.values()):
        message = f"One tensor of {quantity(snapshot.asked_gb, 'GB')} is more than all that torch held."
        return f"{message} Check its shape on that line, and lower the batch size or the sequence length."
    return f"{_LARGEST[part]} the most, {quantity(split[part], 'GB')}. {_FOR_A_PART[part]}"


def _others_share(text: str) -> float | None:
    """The share of the card that other processes hold, if torch's message shows that it is most of it."""
    total, free = _gib(r"capac\w+ of {}", text), _gib(r"{} is free", text)
    used, unused = _gib(r"{} is allocated by PyTorch", text), _gib(r"{} is reserved by PyTorch but", text)
    if not total or free is None or used is None or unused is None:
        return None
    share = (total - free - used - unused) / total
    return share if share > 0.5 else None


def _gib(pattern: str, text: str) -> float | None:
    found = re.search(pattern.format(r"(\d+(?:\.\d+)?) (bytes|[KMG]iB)"), text)
    return float(found[1]) * _GIB[found[2]] if found else None
