"""From a run to its verdict."""

from gputui.analysis import causes, checks, summary
from gputui.runs.run import Run
from gputui.runs.verdict import Cause, Check, Environment, Metrics, Status, Verdict
from gputui.units import card_name, milliseconds, percent, plural


def verdict_of(run: Run) -> Verdict:
    """The recorder's verdict once there is one. Until then, and if it is lost, what the events say."""
    return run.folder.stored_verdict() or judge(run)


def judge(run: Run) -> Verdict:
    metrics, environment = summary.metrics(run), summary.environment(run)
    made = checks.evaluate(run, metrics)
    cause = causes.cause(run)
    status = _status(run, cause, made)
    return Verdict(
        id=run.meta.id,
        name=run.meta.name,
        path=str(run.folder.path),
        created=run.meta.created,
        status=status,
        passed=status == "passed",
        headline=_headline(run, status, cause, made, metrics, environment),
        cause=cause,
        checks=made,
        notices=[notice.text for notice in run.notices],
        metrics=metrics,
        config=run.config,
        environment=environment,
    )


def _status(run: Run, cause: Cause | None, made: list[Check]) -> Status:
    if not run.ended:
        return "running" if run.live else "interrupted"
    if cause and cause.kind != "nan":
        return "crashed"
    if any(node.exit and node.exit.stopped for node in run.nodes.values()):
        return "stopped"
    if cause or any(check.status == "fail" for check in made):
        return "failed"
    return "passed" if any(c.name == checks.MAIN and c.status == "pass" for c in made) else "unchecked"


def _headline(
    run: Run, status: Status, cause: Cause | None, made: list[Check], metrics: Metrics, where: Environment
) -> str:
    if cause:
        return cause.message
    planned = run.config.steps
    progress = f"{metrics.steps:,} of {plural(planned, 'step')}" if planned else plural(metrics.steps, "step")
    if status == "running":
        return f"Still going, after {progress}."
    if status == "stopped":
        return f"Stopped after {progress}."
    if status == "interrupted":
        return f"The recorder died after {progress}, so the run has no result."
    if status == "failed":
        first, *others = (check for check in made if check.status == "fail")
        sentence = f"The {first.name} check failed: {first.detail.split('. ')[0]}"
        if others:
            sentence += f"; so did {', '.join(check.name for check in others)}"
    elif status == "unchecked":
        why = next(check.detail for check in made if check.name == checks.MAIN)
        sentence = f"It ended well, but its main check was not made: {why}"
    else:
        drop_pct = metrics.loss_decrease_pct or 0
        change = f"{'fell' if drop_pct >= 0 else 'rose'} {percent(abs(drop_pct))}"
        place = "the CPU" if run.on_cpu else f"the {card_name(where.device or 'GPU')}"
        sentence = f"Training works on {place}: the loss {change}"
        sentence += f" in {plural(metrics.steps, 'step')}"
        if metrics.median_step_ms is not None:
            sentence += f" of {milliseconds(metrics.median_step_ms)}"
    return f"{sentence}{_caveats(run)}."


def _caveats(run: Run) -> str:
    caveats = [
        words
        for applies, words in (
            (run.on_cpu, "no GPU tested"),
            (run.lead.facts.weights == "random", "random weights"),
            (run.notice("engine"), "no CUDA graph"),
            (run.notice("dtype"), f"in {run.lead.facts.dtype}"),
        )
        if applies
    ]
    return f" ({', '.join(caveats)})" if caveats else ""
