"""A row for each rank, with its GPU."""

from gputui.analysis import ranks
from gputui.data.parts import Rank
from gputui.data.run import RunData
from gputui.hardware import slowdowns
from gputui.protocol.series import GpuSeries, StepSeries
from gputui.report.text.lines import Line, fit, muted, strong, table, text
from gputui.units import UNKNOWN, milliseconds, number, quantity


def rows(run: RunData, cells: int) -> list[Line]:
    if run.world_size == 1:
        return []
    slowest = ranks.slowest(run)
    heads = ["rank", "steps", "loss", "step", "work", "VRAM", "GPU", "busy", "°C", "W", ""]
    body = [
        _row(run, number, run.ranks.get(number, Rank()), number == slowest)
        for number in range(run.world_size)
    ]
    # A column that no rank has a value for, such as the GPU's on a CPU, is left out.
    kept = [index for index in range(len(heads)) if any(row[index] not in ("", UNKNOWN) for row in body)]
    styled = [[muted(heads[index]) for index in kept]]
    for row in body:
        styled.append(
            [strong(row[i], "warn") if i == len(heads) - 1 else fit(text(row[i]), 16) for i in kept]
        )
    return table(styled, cells, "l" + "r" * (len(kept) - 2), wrap_last=False)


def _row(run: RunData, index: int, rank: Rank, slowest: bool) -> list[str]:
    card, ended = run.card_of(rank), rank.series[StepSeries.TIME].last

    def reading(name: GpuSeries) -> float | None:
        return card.series[name].at(None if run.live else ended) if card else None

    def whole(name: GpuSeries, unit: str = "") -> str:
        value = reading(name)
        return UNKNOWN if value is None else f"{value:.0f}{unit}"

    notes = ["◂ slowest"] if slowest else []
    notes += slowdowns.reasons(reading(GpuSeries.CLOCK_EVENTS))
    if card and card.lost:
        notes.append("lost")
    host = rank.device.host if rank.device and run.config.nnodes > 1 else None
    return [
        f"{index} {host or ''}".strip(),
        f"{rank.steps:,}",
        number(rank.series[StepSeries.LOSS].last),
        milliseconds(rank.series[StepSeries.STEP_MS].last),
        milliseconds(ranks.own_work_ms(rank)),
        quantity(rank.series[StepSeries.PEAK_MEM_GB].last, "GB"),
        str(card.info.index) if card else UNKNOWN,
        whole(GpuSeries.BUSY_PCT, "%"),
        whole(GpuSeries.TEMPERATURE_C),
        whole(GpuSeries.POWER_W),
        ", ".join(notes),
    ]
