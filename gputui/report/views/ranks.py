"""A row for each rank with its GPU or, where one process uses several, a row for each GPU."""

from gputui.analysis.metrics import cards, timing
from gputui.data.parts import Card, Rank
from gputui.data.run import RunData
from gputui.hardware import specs
from gputui.protocol.series import GpuSeries, StepSeries
from gputui.report.text.lines import Line, fit, muted, strong, table, text
from gputui.units import GB, UNKNOWN, card_name, milliseconds, number, quantity


def count_rows(run: RunData) -> int:
    """0 where there is no table to show."""
    if run.world_size > 1:
        return run.world_size if run.traits.has_worker else len(run.ranks)
    return len(run.used_cards) if len(run.used_cards) > 1 else 0


def title(run: RunData, slowest: int | None) -> str:
    if run.world_size == 1:
        return f"{count_rows(run)} GPUs"
    if lags := cards.lags(run):
        return f"{run.world_size} ranks, {lags[0].card.title} lags"
    return f"{run.world_size} ranks" + ("" if slowest is None else f", rank {slowest} is the slowest")


def rows(run: RunData, cells: int) -> list[Line]:
    if not count_rows(run):
        return []
    if run.world_size == 1:
        heads = ["GPU", "card", "in use", "busy", "°C", "W", ""]
        return _table(heads, [_card_row(run, card) for card in run.used_cards], cells)
    if run.traits.reads_card_health:
        return _checked_cards(run, cells)
    slowest = timing.slowest_rank(run)
    heads = ["rank", "steps", "loss", "step", "work", "VRAM", "GPU", "busy", "°C", "W", ""]
    body = [
        _row(run, number, run.ranks.get(number, Rank()), number == slowest)
        for number in range(run.world_size)
        if number in run.ranks or run.traits.has_worker
    ]
    return _table(heads, body, cells)


def _checked_cards(run: RunData, cells: int) -> list[Line]:
    heads = ["rank", "GPU", "TFLOP/s", "burst", "GB/s", "to device", "busy", "°C", "W", ""]
    lagging, body = {lag.card.rank for lag in cards.lags(run)}, []
    for card in cards.figures(run):
        rank = run.ranks[card.rank]
        notes = [f"{card.wrong_products:,} wrong"] if card.wrong_products else []
        notes += ["◂ lags"] if card.rank in lagging else []
        speeds = (card.sustained_tflops, card.burst_tflops, card.memory_gb_per_s, card.to_device_gb_per_s)
        place = [str(card.rank), UNKNOWN if card.gpu is None else str(card.gpu)]
        body.append([*place, *map(number, speeds), *_vitals(run, rank, run.card_of(rank), notes)])
    return _table(heads, body, cells) if body else []


def _table(heads: list[str], body: list[list[str]], cells: int) -> list[Line]:
    # A column that no rank has a value for, such as the GPU's on a CPU, is left out.
    kept = [index for index in range(len(heads)) if any(row[index] not in ("", UNKNOWN) for row in body)]
    styled = [[muted(heads[index]) for index in kept]]
    for row in body:
        styled.append(
            [strong(row[i], "warn") if i == len(heads) - 1 else fit(text(row[i]), 16) for i in kept]
        )
    return table(styled, cells, "l" + "r" * (len(kept) - 2), wrap_last=False)


def _reading(run: RunData, rank: Rank, card: Card | None, name: GpuSeries) -> float | None:
    """The latest reading or, once the run has ended, that at the rank's last step."""
    return card.series[name].at(None if run.live else rank.series[StepSeries.TIME].last) if card else None


def _vitals(run: RunData, rank: Rank, card: Card | None, notes: list[str]) -> list[str]:
    """The last cells of a row: busy, temperature, power, and the notes."""

    def whole(name: GpuSeries, unit: str = "") -> str:
        value = _reading(run, rank, card, name)
        return UNKNOWN if value is None else f"{value:.0f}{unit}"

    notes = notes + specs.slowdown_reasons(_reading(run, rank, card, GpuSeries.CLOCK_EVENTS))
    if card and card.lost:
        notes.append("lost")
    readings = [whole(GpuSeries.BUSY_PCT, "%"), whole(GpuSeries.TEMPERATURE_C), whole(GpuSeries.POWER_W)]
    return [*readings, ", ".join(notes)]


def _card_row(run: RunData, card: Card) -> list[str]:
    used_bytes = _reading(run, run.lead, card, GpuSeries.USED_BYTES)
    used = quantity(None if used_bytes is None else used_bytes / GB, "GB")
    return [str(card.info.index), card_name(card.info.name), used, *_vitals(run, run.lead, card, [])]


def _row(run: RunData, index: int, rank: Rank, slowest: bool) -> list[str]:
    card = run.card_of(rank)
    host = rank.device.host if rank.device and run.config.nnodes > 1 else None
    return [
        f"{index} {host or ''}".strip(),
        f"{rank.steps:,}",
        number(rank.series[StepSeries.LOSS].last),
        milliseconds(rank.series[StepSeries.STEP_MS].last),
        milliseconds(timing.own_work_ms(rank)),
        quantity(rank.series[StepSeries.PEAK_MEM_GB].last, "GB"),
        str(card.info.index) if card else UNKNOWN,
        *_vitals(run, rank, card, ["◂ slowest"] if slowest else []),
    ]
