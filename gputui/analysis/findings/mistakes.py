"""The wording of each silent bug that the probe reports, such as a missing zero_grad()."""

from collections.abc import Callable

from gputui import events
from gputui.analysis.findings.common import at_line
from gputui.analysis.verdict import Finding
from gputui.data.run import RunData
from gputui.protocol.mistakes import MistakeKind


def _applied_twice(activation: str, loss: str) -> Callable[[events.Mistake], Finding]:
    """The subject is the line of the loss, if that is another than the activation's."""
    return lambda mistake: Finding(
        "double_softmax",
        f"A {activation}{at_line(mistake.line)} feeds {loss}{at_line(mistake.subject)}, "
        "which applies its own.",
        "The loss then sees values between 0 and 1 as logits. It cannot get near 0, and its gradients fade.",
        f"Give the loss the logits, and apply the {activation} only for predictions.",
    )


_FINDINGS: dict[MistakeKind, Callable[[events.Mistake], Finding]] = {
    "grads_not_cleared": lambda mistake: Finding(
        "grads_not_cleared",
        f"The gradients{f' of {mistake.subject}' if mistake.subject else ''} are not cleared between "
        f"updates, so each backward pass{at_line(mistake.line)} adds to the last step's.",
        "Every update follows the sum of all gradients so far, which soon makes the loss swing or grow.",
        "Call optimizer.zero_grad() after each optimizer.step().",
    ),
    "not_in_optimizer": lambda mistake: Finding(
        "not_in_optimizer",
        f"The backward pass{at_line(mistake.line)} gives gradients to weights that no optimizer holds: "
        f"{mistake.subject}.",
        "They keep the values that they started with, and their gradients cost time and memory.",
        "Make the optimizer after the model is complete, with all of its parameters. If they are meant to "
        "stay fixed, call requires_grad_(False) on them.",
    ),
    "softmax_before_loss": _applied_twice("softmax", "cross-entropy"),
    "sigmoid_before_loss": _applied_twice("sigmoid", "BCE with logits"),
    "loss_broadcast": lambda mistake: Finding(
        "loss_broadcast",
        f"The loss{at_line(mistake.line)} broadcasts the prediction from shape {mistake.subject}.",
        "Each prediction is held against several targets, so the model learns their mean.",
        "Give the prediction and the target the same shape, with squeeze(-1) or unsqueeze(-1).",
    ),
    "eval_mode": lambda mistake: Finding(
        "eval_mode",
        f"{mistake.subject or 'The model'} was put in eval mode for an evaluation{at_line(mistake.line)}, "
        "and training goes on in that mode.",
        "Dropout is off, and batch norm no longer follows the data.",
        "Call model.train() after each evaluation.",
    ),
    "clip_before_unscale": lambda mistake: Finding(
        "clip_before_unscale",
        f"The gradients are clipped{at_line(mistake.line)} while they still carry the GradScaler's factor.",
        "They are divided by that factor afterwards, so they end up thousands of times below the limit.",
        "Call scaler.unscale_(optimizer) before clipping.",
    ),
    "same_shuffle": lambda mistake: Finding(
        "same_shuffle",
        f"The DistributedSampler gives the same order in each epoch{at_line(mistake.line)}.",
        "Each rank sees the same batches again and again, as if there were no shuffle.",
        "Call sampler.set_epoch(epoch) before each epoch.",
    ),
    "workers_repeat": lambda mistake: Finding(
        "duplicate_batches",
        f"The {mistake.subject} workers of a DataLoader{at_line(mistake.line)} give the same batches.",
        "Each batch is trained on once for every worker, one time after another.",
        "Split an IterableDataset by torch.utils.data.get_worker_info(), and seed its random generator in "
        "each worker.",
    ),
}


def reported_by_the_probe(run: RunData) -> list[Finding]:
    first = {mistake.kind: mistake for mistake in reversed(run.mistakes)}
    return [describe(first[kind]) for kind, describe in _FINDINGS.items() if kind in first]
