"""A row for each rank, with its GPU."""

from gputui.analysis import clock_events, ranks
from gputui.report.lines import Line, fit, muted, strong, table, text
from gputui.runs.run import Rank, Run
from gputui.units import UNKNOWN, milliseconds, number, quantity


def rows(run: Run, cells: int) -> list[Line]:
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


def _row(run: Run, index: int, rank: Rank, slowest: bool) -> list[str]:
    card, ended = run.card_of(rank), rank.series["time"].last
    readings = [
        card.series[name].at(None if run.live else ended) if card else None
        for name in ("busy_pct", "temperature_c", "power_w", "clock_events")
    ]
    notes = ["◂ slowest"] * slowest + clock_events.reasons(readings[3]) + ["lost"] * bool(card and card.lost)
    host = rank.device.host if rank.device and run.config.nnodes > 1 else None
    return [
        f"{index} {host or ''}".strip(),
        f"{rank.steps:,}",
        number(rank.series["loss"].last),
        milliseconds(rank.series["step_ms"].last),
        milliseconds(ranks.own_work_ms(rank)),
        quantity(rank.series["peak_mem_gb"].last, "GB"),
        str(card.info.index) if card else UNKNOWN,
        *(
            UNKNOWN if v is None else f"{v:.0f}{unit}"
            for v, unit in zip(readings, ("%", "", ""), strict=False)
        ),
        ", ".join(notes),
    ]
