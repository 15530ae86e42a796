"""The sections of the HTML export, from the verdict at its top to the source at its foot."""

import time
from pathlib import Path
from typing import TextIO
from xml.etree.ElementTree import Element, tostring

from gputui import __version__
from gputui.analysis.metrics.summaries import VAL_LOSS
from gputui.analysis.metrics.table import throughput_text
from gputui.analysis.verdict import Verdict
from gputui.config.values import format_value
from gputui.data.run import RunData
from gputui.report.export.page import charts
from gputui.report.export.page.tags import definitions, group, prose, section, tag
from gputui.report.text.lines import unstyled
from gputui.report.text.marks import STATUSES
from gputui.report.views import source, speedups
from gputui.report.views import verdict as parts
from gputui.units import card_name, clock, milliseconds, number, quantity

_STYLES = Path(__file__).with_name("page.css")
_NOTHING_FROM_OUTSIDE = "default-src 'none'; style-src 'unsafe-inline'"
_CHECKS = {"pass": ("✓", "good"), "fail": ("✗", "bad"), "skip": ("–", "plain")}
_MAX_TILES = 6


def write_run(run: RunData, verdict: Verdict, file: TextIO) -> None:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_NOTHING_FROM_OUTSIDE),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{verdict.name}: {STATUSES[verdict.status].word}"),
        tag("style", _STYLES.read_text(encoding="utf-8")),
    )
    figures = definitions(verdict.figures)
    notices = [prose("li", notice) for notice in parts.further_notices(verdict)]
    stack = "\n".join(parts.stack_rows(verdict))
    main = tag(
        "main",
        _header(verdict),
        _tiles(verdict),
        section("Findings", *_findings(verdict), group("ul.card.notices", notices)),
        section("Stack", tag("pre.card", stack) if stack else None),
        section("Learning", charts.loss_chart(run), *charts.own_metrics(run)),
        section(
            "Time and memory",
            charts.time_bar(verdict),
            charts.profile_bar(verdict),
            charts.memory_bar(verdict),
            charts.machine_charts(run, verdict),
        ),
        group(
            "div.grid",
            [section("Checks", _checks(verdict)), section("Figures", group("div.card", [figures]))],
        ),
        section("Source", _source(verdict)),
        tag("footer", f"Run {verdict.id}, exported by gputui {__version__}."),
    )
    page = tag("html", head, tag("body", main), lang="en")
    file.write(f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n")


def _header(verdict: Verdict) -> Element:
    sign, word, style, _ = STATUSES[verdict.status]
    where = verdict.environment
    about = [
        time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(verdict.created)),
        where.device and card_name(where.device),
        f"{where.world_size} ranks" if (where.world_size or 1) > 1 else None,
        where.host,
    ]
    advice = verdict.cause.advice if verdict.cause else None
    return tag(
        "header",
        tag("div.title", tag(f"span.status.{style}", f"{sign} {word}"), tag("h1", verdict.name)),
        prose("p.headline", verdict.headline),
        tag("p.gain", gain) if (gain := unstyled(speedups.gain(verdict))) else None,
        prose("p.advice", advice) if advice else None,
        *(tag("p.about", sentence) for sentence in parts.scope(verdict)),
        tag("p.about", " · ".join(filter(None, about))),
    )


def _tiles(verdict: Verdict) -> Element | None:
    """The few figures that are looked for first: a label, a value and a remark for each."""
    metrics, tiles = verdict.metrics, []
    first, last = metrics.loss_ends
    if last is not None:
        tiles.append(("Loss", number(last), f"from {number(first)}"))
    if (val := metrics.logged.get(VAL_LOSS)) and val.min is not None:
        tiles.append(("Best validation loss", number(val.min, 4), f"last {number(val.last, 4)}"))
    if metrics.steps:
        tiles.append(
            ("Steps", f"{metrics.steps:,}", f"in {clock(metrics.duration_s)}" if metrics.duration_s else "")
        )
    figures = dict(verdict.figures)
    for label, heading in (("step", "Step time"), ("latency", "Latency")):
        if label in figures:
            tiles.append((heading, figures[label], f"p95 {milliseconds(metrics.p95_step_ms)}"))
    if metrics.throughput:
        value, _, unit = throughput_text(metrics).partition(" ")
        tiles.append(("Throughput", value, unit))
    if metrics.peak_mem_gb:
        tiles.append(("Peak VRAM", quantity(metrics.peak_mem_gb, "GB"), ""))
    if metrics.mfu_pct:
        tiles.append(("MFU", quantity(metrics.mfu_pct, "%"), "of the card's rated speed"))
    shown = tiles[:_MAX_TILES]
    return group(
        "div.tiles",
        (
            tag("div.card", tag("span", name), tag("b", figure), tag("span", remark))
            for name, figure, remark in shown
        ),
    )


def _findings(verdict: Verdict) -> list[Element]:
    return [
        tag(
            "article.card.finding",
            tag("span.kind", f"▲ {finding.kind}"),
            prose("h3", finding.what),
            tag("dl", tag("div", tag("dt", "why"), prose("dd", finding.why))),
            tag("dl", tag("div", tag("dt", "next"), prose("dd", finding.next))),
        )
        for finding in verdict.findings
    ]


def _checks(verdict: Verdict) -> Element | None:
    rows = []
    for check in verdict.checks:
        sign, style = _CHECKS[check.status]
        measured = f"{parts.value_text(check)} {parts.limit_text(check)} " if check.value is not None else ""
        name = tag("dt", tag(f"b.{style}", sign, title=check.status), f" {check.name}")
        rows.append(tag("div", name, tag("dd", tag("b", measured), prose("span", check.detail))))
    return group("div.card.checks", [group("dl", rows)])


def _source(verdict: Verdict) -> Element | None:
    facts, config = dict(source.facts(verdict, in_full=True)), verdict.config
    command = facts.pop("command", None)
    settings = " ".join(f"{key}={format_value(value)}" for key, value in config.params.items())
    asked = {"preset": config.preset, "workload": config.workload, "settings": settings}
    pairs = [*facts.items(), *((label, value) for label, value in asked.items() if value)]
    return group(
        "div.card.source",
        [tag("pre.command", command) if command else None, definitions([*pairs, *parts.software(verdict)])],
    )
