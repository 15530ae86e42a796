"""All that is known about a run, built up from its records."""

from collections import defaultdict

from gputui import events
from gputui.config.kinds import Traits
from gputui.config.run_config import Config
from gputui.data.meta import Meta
from gputui.data.parts import Card, Node, Rank
from gputui.protocol.notices import Topic
from gputui.protocol.series import Source


class RunData:
    """The analysis works on this alone. gputui.runs.run.Run fills it from a folder."""

    def __init__(self, meta: Meta, path: str) -> None:
        self.meta = meta
        self.path = path
        self.ranks: defaultdict[int, Rank] = defaultdict(Rank, {0: Rank()})
        self.nodes: defaultdict[int, Node] = defaultdict(Node, {0: Node()})
        self.cards: dict[tuple[int, int], Card] = {}
        """The machines' GPUs, by node and NVML index."""
        self.notices: list[events.Notice] = []
        self.profile_answers: list[events.Profile | events.Notice] = []
        """For each time that a profiler was asked for: rank 0's profile, or why there is none."""
        self.failures: list[events.Failure] = []
        self.stalls: list[events.Stall] = []
        self.from_log: bool | None = None
        """Whether the steps were read from printed text. None until there are any."""
        self.damaged_lines = 0
        self.latest_t = meta.created
        self.live = False
        """Whether a recorder is still at work."""
        self.stop_requested = False
        self.write_problem: str | None = None
        """Why the recorder cannot write the run, as a sentence."""

    @property
    def lead(self) -> Rank:
        return self.ranks[0]

    @property
    def traits(self) -> Traits:
        return self.meta.config.traits

    @property
    def config(self) -> Config:
        """The variant that the worker took, once it has said which device it has."""
        config, device = self.meta.config, self.lead.device
        return config.for_device(device.kind if device else config.device)

    @property
    def exact_steps(self) -> int | None:
        """How many steps a complete run has. A command's --steps is only an estimate, so it has None."""
        return self.config.steps if self.traits.has_worker else None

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

    def has_notice(self, topic: Topic) -> bool:
        return any(notice.topic == topic for notice in self.notices)

    def apply(self, event: events.Event) -> None:
        """Takes in the next record."""
        self.latest_t = max(self.latest_t, event.t)
        match event:
            case events.Steps():
                self._add_steps(event)
            case events.GpuSample():
                if card := self.cards.get((event.node, event.index)):
                    card.add(event)
            case events.HostSample():
                self.nodes[event.node].add(event)
            case events.Stage():
                self.ranks[event.rank].stage = event
            case events.Device():
                self.ranks[event.rank].device = event
            case events.FactsRecord():
                rank = self.ranks[event.rank]
                rank.facts = event.added_to(rank.facts)
            case events.Notice():
                self._add_notice(event)
            case events.Profile():
                self.ranks[event.rank].profiles[event.kind] = event
                if event.rank == 0:
                    self.profile_answers.append(event)
            case events.Failure():
                self.failures.append(event)
            case events.Stack():
                self.ranks[event.rank].stacks.append(event)
            case events.Stall():
                self.stalls.append(event)
            case events.Host():
                self.nodes[event.node].host = event
            case events.Gpu():
                self.cards[event.node, event.index] = Card(event)
            case events.Exit():
                self.nodes[event.node].exit = event

    def _add_steps(self, record: events.Steps) -> None:
        """Printed steps count only until the probe sends one. Then its steps replace them."""
        if record.from_log:
            if self.from_log is False:
                return
            self.from_log = True
        elif record.come_from_the_probe:
            if self.from_log:
                self.ranks[0] = Rank(stage=self.lead.stage, device=self.lead.device, facts=self.lead.facts)
            self.from_log = False
        self.ranks[record.rank].add_steps(record, Source.LOG if record.from_log else self.traits.source)

    def _add_notice(self, notice: events.Notice) -> None:
        if notice.topic == Topic.NO_PROFILE:
            self.profile_answers.append(notice)
        # Each rank may say the same.
        if all((notice.topic, notice.text) != (known.topic, known.text) for known in self.notices):
            self.notices.append(notice)
