"""The checks. Each gives None where it does not apply, and `skip`, never a pass, where it cannot be made."""

from collections.abc import Callable

from gputui.analysis.checks import card, command, common, gate, inference, training
from gputui.config.schema import Kind
from gputui.runs.run import Run
from gputui.runs.verdict import Check, Metrics

_BY_KIND: dict[Kind, tuple[Callable[[Run, Metrics], Check | None], ...]] = {
    "training": (
        *(
            common.weights,
            common.completed,
            common.finite,
            training.channels,
            training.loss,
            training.replicas,
        ),
        *(common.memory, common.stable, common.throttling, training.matches_cpu),
    ),
    "inference": (
        *(common.weights, common.completed, common.finite, inference.logits),
        *(common.memory, common.stable, common.throttling),
    ),
    "card": (
        *(common.completed, common.finite, card.products, card.burst, card.sustained, card.bandwidth),
        *(common.throttling, card.pcie, card.ecc, card.rows),
    ),
    "command": (
        command.exit_code,
        command.finite,
        command.loss,
        common.memory,
        common.stable,
        common.throttling,
    ),
    "log": (command.finite, command.loss, common.stable),
}
_MAIN: dict[Kind, str] = {
    "training": "loss",
    "inference": "logits",
    "card": "products",
    "command": "finite",
    "log": "finite",
}
"""Without this one a run cannot pass."""


def evaluate(run: Run, metrics: Metrics) -> list[Check]:
    functions = (*_BY_KIND[run.config.kind], gate.slowdown, gate.memory_growth)
    return [check for function in functions if (check := function(run, metrics))]


def unmade_main(run: Run, made: list[Check]) -> Check | None:
    """A gate that could not compare has not passed either."""
    main = (_MAIN[run.config.kind], "slowdown")
    return next((check for check in made if check.name in main and check.status != "pass"), None)
