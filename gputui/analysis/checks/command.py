"""The checks of a user's own command, and of a log."""

from gputui.analysis.checks import common, presets
from gputui.analysis.checks.outcomes import judged, not_yet, skip, why_losses_are_missing
from gputui.analysis.failure import accounts, nans, recovery
from gputui.analysis.metrics.table import Metrics
from gputui.analysis.verdict import Check
from gputui.data.run import RunData
from gputui.protocol.notices import Topic
from gputui.protocol.series import StepSeries
from gputui.units import plural


def exit_code(run: RunData, metrics: Metrics) -> Check | None:
    ending = run.exit
    if ending is None or not run.ended:
        return not_yet(run, "exit")
    if ending.stopped:
        return skip("exit", "the run was stopped")
    how = f"was ended by signal {-ending.code}" if ending.code < 0 else f"exited with code {ending.code}"
    return judged("exit", ending.code == 0, f"the command {how}")


def unknown_exit(run: RunData, metrics: Metrics) -> Check | None:
    """A killed process leaves a log that looks healthy. So one that gputui did not start never passes."""
    return skip("exit", "only the parent of a process can know its exit code")


def finite(run: RunData, metrics: Metrics) -> Check | None:
    if nans.non_finite(run):
        return common.finite(run, metrics)
    printed_nan = next((notice for notice in run.notices if notice.topic == Topic.PRINTED_NAN), None)
    if printed_nan and run.traits.is_attached:  # From outside, every loss is a printed one.
        return judged("finite", False, printed_nan.text.removesuffix("."))
    losses = len(run.lead.series[StepSeries.LOSS])
    if not losses:
        why = "no training loss was seen" if metrics.steps else "no training step was seen"
        if run.has_notice(Topic.PROBE_ABSENT):
            why += f", and {Topic.PROBE_ABSENT.bars_pass}"
        return skip("finite", why) if run.ended else not_yet(run, "finite")
    # Whatever was not seen may have been a NaN.
    if missing := why_losses_are_missing(run) or accounts.what_was_missed(run):
        return skip("finite", missing)
    if logged_nan := nans.logged_non_finite(run):
        return skip("finite", logged_nan)
    if run.traits.has_own_exit_code and run.ended and (doubt := recovery.why_work_may_be_lost(run)):
        return skip("finite", doubt)
    return judged("finite", True, f"no NaN or inf in {plural(losses, 'loss value')}")


def loss(run: RunData, metrics: Metrics) -> Check | None:
    checks = run.config.checks
    asked = checks.max_loss_ratio is not None or checks.max_final_loss is not None
    return presets.loss(run, metrics) if asked else None
