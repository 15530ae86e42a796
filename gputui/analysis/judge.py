"""From a run to its verdict."""

from gputui.analysis import causes, checks, findings, stalls, summary
from gputui.analysis.checks import gate
from gputui.runs.run import Run
from gputui.runs.verdict import Cause, Check, Environment, Metrics, Status, Verdict
from gputui.units import card_name, milliseconds, number, percent, plural, quantity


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
        findings=findings.find(run, metrics),
        notices=warnings(run),
        stalls=stalls.stalls(run),
        metrics=metrics,
        config=run.config,
        environment=environment,
        command_exit_code=_command_exit_code(run),
    )


def warnings(run: Run) -> list[str]:
    """The notices and the stalls that did not end the run, oldest first."""
    said = [(notice.t, notice.text) for notice in run.notices]
    fatal = {record.step for record in run.stalls if record.fatal}
    began = {record.step: record.t for record in reversed(run.stalls)}
    for stall in stalls.stalls(run):
        # The ranks need a moment to answer, and the sentence names one of them.
        if stall.step not in fatal and (
            None not in stall.stacks.values() or run.latest_t > began[stall.step] + 1
        ):
            said.append((began[stall.step], f"A stall: {stalls.describe(run, stall)}"))
    problem = run.folder.problem() if run.live else None
    return [words for _, words in sorted(said)] + list(filter(None, [gate.changes(run), problem]))


def _command_exit_code(run: Run) -> int | None:
    ending = run.nodes[0].exit
    if not run.config.command or ending is None or ending.stopped:
        return None
    return ending.code if ending.code >= 0 else 128 - ending.code


def _status(run: Run, cause: Cause | None, made: list[Check]) -> Status:
    if not run.ended:
        return "running" if run.live else "interrupted"
    if cause and cause.kind != "nan":
        return "crashed"
    if causes.stopped(run):
        return "stopped"
    if cause or any(check.status == "fail" for check in made):
        return "failed"
    return "unchecked" if checks.unmade_main(run, made) else "passed"


def _headline(
    run: Run, status: Status, cause: Cause | None, made: list[Check], metrics: Metrics, where: Environment
) -> str:
    if cause:
        return f"{cause.message[:-1]}{_caveats(run)}." if cause.kind == "nan" else cause.message
    planned = run.config.steps
    progress = f"{metrics.steps:,} of {plural(planned, 'step')}" if planned else plural(metrics.steps, "step")
    if status == "running":
        return f"Still going, after {progress}."
    if status == "stopped":
        return f"Stopped after {progress}."
    if status == "interrupted":
        return run.folder.problem() or f"The recorder died after {progress}, so the run has no result."
    if status == "failed":
        first, *others = (check for check in made if check.status == "fail")
        sentence = f"The {first.name} check failed: {first.detail.split('. ')[0]}"
        if others:
            sentence += f"; so did {', '.join(check.name for check in others)}"
    elif unmade := checks.unmade_main(run, made):
        sentence = f"It ended well, but its main check was not made: {unmade.detail}"
    else:
        sentence = _good_news(run, metrics, where)
    return f"{sentence}{_caveats(run)}."


def _good_news(run: Run, metrics: Metrics, where: Environment) -> str:
    place = "the CPU" if run.on_cpu else f"the {card_name(where.device or 'GPU')}"
    pace = "" if metrics.median_step_ms is None else f" of {milliseconds(metrics.median_step_ms)}"
    if run.config.kind == "card":
        speeds = f"{quantity(metrics.sustained_tflops, 'TFLOP/s')} sustained"
        return f"T{place[1:]} computes correctly, at {speeds} and {quantity(metrics.memory_gb_per_s, 'GB/s')}"
    if run.config.kind == "inference":
        return f"Inference works on {place}: the logits repeat over {metrics.steps:,} passes{pace}"
    if run.config.workload is None:
        ended = "The log shows" if run.config.file else "The command ended well, with"
        losses = f"from {number(metrics.initial_loss)} to {number(metrics.final_loss)}"
        return f"{ended} finite losses {losses} in {plural(metrics.steps, 'step')}{pace}"
    drop_pct = metrics.loss_decrease_pct or 0
    change = f"{'fell' if drop_pct >= 0 else 'rose'} {percent(abs(drop_pct))}"
    ranks = f" with {run.world_size} ranks" if run.world_size > 1 else ""
    return f"Training works on {place}{ranks}: the loss {change} in {plural(metrics.steps, 'step')}{pace}"


def _caveats(run: Run) -> str:
    caveats = [
        words
        for applies, words in (
            (run.on_cpu, "no GPU tested"),
            (run.lead.facts.weights == "random", "random weights"),
            (run.from_log and run.config.command, "read from its output"),
            (run.notice("engine"), "no CUDA graph"),
            (run.notice("dtype"), f"in {run.lead.facts.dtype}"),
        )
        if applies
    ]
    return f" ({', '.join(caveats)})" if caveats else ""
