"""A run in memory. A live run, a finished one and a recording are all read by this."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import msgspec

from gputui import events
from gputui.config.model import Config
from gputui.runs import cache
from gputui.runs.folder import RunFolder
from gputui.runs.series import Series
from gputui.runs.tail import Tail

PHASES = ("data", "forward", "backward", "optimizer", "other")
UNTIMED = ("warmup", "profiled")
"""A step that has one of these series stays out of the statistics."""


def _columns() -> defaultdict[str, Series]:
    return defaultdict(Series)


@dataclass
class Rank:
    """One training process."""

    steps: int = 0
    series: defaultdict[str, Series] = field(default_factory=_columns)
    """By step."""
    timed_ms: Series = field(default_factory=Series)
    """The time of each step that counts for the statistics."""
    stage: events.Stage | None = None
    device: events.Device | None = None
    stacks: list[events.Stack] = field(default_factory=list)
    profiles: dict[str, events.Profile] = field(default_factory=dict)
    """The latest of each kind."""
    facts: events.Facts = field(default_factory=lambda: events.Facts(t=0))

    def add_steps(self, record: events.Steps) -> None:
        steps, columns = record.step, record.series
        self.steps = max(self.steps, max(steps, default=0))
        for name, column in columns.items():
            _extend(self.series[name], steps, column)
        if times := columns.get("step_ms"):
            for name in UNTIMED:
                if name in columns:
                    times = [None if mark else ms for ms, mark in zip(times, columns[name], strict=True)]
            _extend(self.timed_ms, steps, times)

    def add_facts(self, record: events.Facts) -> None:
        known = {key: value for key, value in msgspec.structs.asdict(record).items() if value is not None}
        self.facts = msgspec.structs.replace(self.facts, **known)


def _extend(series: Series, steps: list[int], column: list[float | None]) -> None:
    if None in column:
        steps = [step for step, value in zip(steps, column, strict=True) if value is not None]
        column = [value for value in column if value is not None]
    series.extend(steps, cast(list[float], column))


@dataclass
class Sampled:
    """Readings that the recorder takes, by Unix time."""

    series: defaultdict[str, Series] = field(default_factory=_columns)

    def add(self, sample: events.GpuSample | events.HostSample) -> None:
        for name in sample.__struct_fields__:
            if name not in ("t", "node", "index", "lost") and (value := getattr(sample, name)) is not None:
                self.series[name].append(sample.t, value)


@dataclass(kw_only=True)
class Card(Sampled):
    info: events.Gpu
    lost: bool = False


@dataclass
class Node(Sampled):
    host: events.Host | None = None
    exit: events.Exit | None = None


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.meta = folder.meta
        self.ranks: defaultdict[int, Rank] = defaultdict(Rank, {0: Rank()})
        self.nodes: defaultdict[int, Node] = defaultdict(Node, {0: Node()})
        self.cards: dict[tuple[int, int], Card] = {}
        """By node and NVML index."""
        self.notices: list[events.Notice] = []
        self.profile_answers: list[events.Profile | events.Notice] = []
        """For each time that a profiler was asked for: rank 0's profile, or why there is none."""
        self.failures: list[events.Failure] = []
        self.stalls: list[events.Stall] = []
        self.from_log: bool | None = None
        """Whether the steps were read from printed text. None until there are any."""
        self.damaged_lines = 0
        self.latest_t = self.meta.created
        self.live = False
        self._tails: dict[Path, Tail] = {}
        self._problem: str | None = None
        self._kept: list[events.Event] = []
        if cached := cache.load(folder.path):
            self._restore(*cached)
        known_bytes = self._read_bytes
        self.refresh()
        if self._read_bytes - known_bytes > cache.WORTH_IT_BYTES:
            self._save()

    @property
    def lead(self) -> Rank:
        return self.ranks[0]

    @property
    def config(self) -> Config:
        """The variant that the worker took, once it has said which device it has."""
        config, device = self.meta.config, self.lead.device
        return config.for_device(device.kind if device else config.device)

    @property
    def on_cpu(self) -> bool:
        return self.lead.device is not None and self.lead.device.kind == "cpu"

    @property
    def ended(self) -> bool:
        """Whether every recorder saw its workload end."""
        return all(node.exit for node in self.nodes.values())

    @property
    def used_cards(self) -> list[Card]:
        """The cards that ranks said they took, rank 0's first."""
        by_uuid = {card.info.uuid: card for card in self.cards.values()}
        uuids = dict.fromkeys(rank.device.uuid for _, rank in sorted(self.ranks.items()) if rank.device)
        return [by_uuid[uuid] for uuid in uuids if uuid in by_uuid]

    @property
    def world_size(self) -> int:
        return max([1, *(rank.device.world_size for rank in self.ranks.values() if rank.device)])

    def card_of(self, rank: Rank) -> Card | None:
        uuid = rank.device.uuid if rank.device else None
        return next((card for card in self.cards.values() if card.info.uuid == uuid), None)

    def notice(self, topic: str) -> str | None:
        return next((notice.text for notice in self.notices if notice.topic == topic), None)

    def refresh(self) -> bool:
        """Reads what has been added, and says whether anything changed."""
        # Asked first: a recorder that is gone by now has written all that it ever will.
        live = self.folder.is_live()
        problem = self.folder.problem()
        changed = (live, problem) != (self.live, self._problem)
        self.live, self._problem = live, problem
        for path in self.folder.events_paths():
            for line in self._tails.setdefault(path, Tail(path)).lines():
                changed = True
                if event := events.decode(line):
                    self._apply(event)
                else:
                    self.damaged_lines += 1
        return changed

    @property
    def _read_bytes(self) -> int:
        return sum(tail.read_to for tail in self._tails.values())

    def _save(self) -> None:
        owners = {("rank", number, 0): rank.series for number, rank in self.ranks.items()}
        owners |= {("node", number, 0): node.series for number, node in self.nodes.items()}
        owners |= {("card", *where): card.series for where, card in self.cards.items()}
        columns = {(*owner, name): one for owner, series in owners.items() for name, one in series.items()}
        columns |= {("timed", number, 0, ""): rank.timed_ms for number, rank in self.ranks.items()}
        contents = cache.Contents(
            read_to={path.name: tail.read_to for path, tail in self._tails.items()},
            kept=self._kept,
            steps={number: rank.steps for number, rank in self.ranks.items()},
            from_log=self.from_log,
            damaged_lines=self.damaged_lines,
            latest_t=self.latest_t,
            lost_cards=[where for where, card in self.cards.items() if card.lost],
        )
        cache.save(self.folder.path, contents, {key: one for key, one in columns.items() if len(one)})

    def _restore(self, contents: cache.Contents, columns: dict[cache.Key, Series]) -> None:
        for event in contents.kept:
            self._apply(event)
        for (owner, number, index, name), series in columns.items():
            if owner == "timed":
                self.ranks[number].timed_ms = series
            elif owner == "card":
                self.cards[number, index].series[name] = series
            else:
                (self.ranks[number] if owner == "rank" else self.nodes[number]).series[name] = series
        for number, steps in contents.steps.items():
            self.ranks[number].steps = steps
        for where in contents.lost_cards:
            self.cards[where].lost = True
        self.from_log, self.damaged_lines = contents.from_log, contents.damaged_lines
        self.latest_t = contents.latest_t
        paths = {self.folder.path / name: offset for name, offset in contents.read_to.items()}
        self._tails = {path: Tail(path, offset) for path, offset in paths.items()}

    def _add_steps(self, event: events.Steps) -> None:
        if event.from_log and self.from_log is False:
            return
        if event.from_log != self.from_log and not event.only_left_over:
            if self.from_log:
                self.ranks[0] = Rank(stage=self.lead.stage, device=self.lead.device, facts=self.lead.facts)
            self.from_log = event.from_log
        self.ranks[event.rank].add_steps(event)

    def _apply(self, event: events.Event) -> None:
        self.latest_t = max(self.latest_t, event.t)
        if not isinstance(event, events.Routine):
            self._kept.append(event)
        match event:
            case events.Steps():
                self._add_steps(event)
            case events.GpuSample():
                if card := self.cards.get((event.node, event.index)):
                    card.add(event)
                    card.lost = event.lost
            case events.HostSample():
                self.nodes[event.node].add(event)
            case events.Stage():
                self.ranks[event.rank].stage = event
            case events.Device():
                self.ranks[event.rank].device = event
            case events.Facts():
                self.ranks[event.rank].add_facts(event)
            case events.Notice():
                self.profile_answers += [event] * (event.topic == "no_profile")
                if all(event.text != notice.text for notice in self.notices):
                    self.notices.append(event)
            case events.Profile():
                self.ranks[event.rank].profiles[event.kind] = event
                self.profile_answers += [event] * (event.rank == 0)
            case events.Failure():
                self.failures.append(event)
            case events.Stack():
                self.ranks[event.rank].stacks.append(event)
            case events.Stall():
                self.stalls.append(event)
            case events.Host():
                self.nodes[event.node].host = event
            case events.Gpu():
                self.cards[event.node, event.index] = Card(info=event)
            case events.Exit():
                self.nodes[event.node].exit = event
