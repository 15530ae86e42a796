"""RunData: a run in memory, built up by applying its records in order."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np

from gputui import events
from gputui.config.kinds import Traits
from gputui.config.run_config import Config
from gputui.data import resuming
from gputui.data.meta import Meta
from gputui.data.parts import Card, Node, Rank, ReportedMetrics
from gputui.protocol.notices import Topic
from gputui.protocol.series import Source, StepSeries

Value = TypeVar("Value")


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
        self.non_finite: list[events.NonFinite] = []
        self.accounts: list[events.Account] = []
        self.stalls: list[events.Stall] = []
        self.oom_snapshots: dict[int, events.OomSnapshot] = {}
        """The latest of each rank."""
        self.origins: list[events.Origin] = []
        self.mistakes: list[events.Mistake] = []
        self.learning: list[events.Learning] = []
        self.progress: dict[str, events.Progress] = {}
        """The latest record from each ProgressSource."""
        self.steps_before = 0
        """The steps that a resumed job had made. All steps here, but those in `progress`, count them in."""
        self.reported = ReportedMetrics()
        self.stopping: events.Stopping | None = None
        """The latest word on a stop that is under way."""
        self.from_log: bool | None = None
        """Whether the steps were read from printed text. None until there are any."""
        self.records = 0
        """How many have been applied. What is worked out from a run holds until this changes."""
        self.damaged_lines = 0
        self.latest_t = meta.created
        self.live = False
        """Whether a recorder is still at work."""
        self.stop_requested = False
        self.write_problem: str | None = None
        """What is wrong with the run's files, and how to mend it."""
        self.lead_number = 0
        self._cache: dict[str, tuple[object, object]] = {}

    @property
    def lead(self) -> Rank:
        """The rank whose figures stand for the run: the first that has a loss, or else any steps."""
        return self.ranks[self.lead_number]

    @property
    def steps_made(self) -> int:
        """The lead's steps in this run, without those before a resume."""
        return max(self.lead.steps - self.steps_before, 0)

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
        joined = [node for node in self.nodes.values() if node.host or node.exit]
        return bool(joined) and all(node.exit for node in joined)

    @property
    def is_running(self) -> bool:
        """Whether its workload still runs. A run stays live for longer, while its verdict is written."""
        return self.live and not self.ended

    @property
    def exit(self) -> events.Exit | None:
        """How the workload ended: on the first node where it failed by itself, or else on the first node."""
        exits = [node.exit for _, node in sorted(self.nodes.items()) if node.exit]
        failed = [record for record in exits if record.code and not record.stopped]
        return next(iter(failed or [record for record in exits if record.stopped] or exits), None)

    @property
    def is_stopping(self) -> bool:
        """Whether the user has asked the workload to end, with a stop or with a signal."""
        return self.stop_requested or self.stopping is not None

    @property
    def used_cards(self) -> list[Card]:
        """The cards that ranks said they took, the first rank's first."""
        by_uuid = {card.info.uuid: card for card in self.cards.values()}
        ranks = [rank for _, rank in sorted(self.ranks.items())]
        own = [rank.device.uuid for rank in ranks if rank.device]
        others = [uuid for rank in ranks for uuid in rank.facts.other_cards or ()]
        return [by_uuid[uuid] for uuid in dict.fromkeys([*own, *others]) if uuid in by_uuid]

    @property
    def world_size(self) -> int:
        return max([1, *(rank.device.world_size for rank in self.ranks.values() if rank.device)])

    def card_of(self, rank: Rank) -> Card | None:
        uuid = rank.device.uuid if rank.device else None
        return next((card for card in self.cards.values() if card.info.uuid == uuid), None)

    def has_notice(self, topic: Topic) -> bool:
        return any(notice.topic == topic for notice in self.notices)

    def cached(self, name: str, inputs: object, compute: Callable[[], Value]) -> Value:
        """The result of `compute`, which is kept under a name until its inputs change."""
        if name not in self._cache or self._cache[name][0] != inputs:
            self._cache[name] = inputs, compute()
        return cast(Value, self._cache[name][1])

    def apply(self, event: events.Event) -> None:
        """Takes in the next record."""
        self.records += 1
        self.latest_t = max(self.latest_t, event.t)
        if self.steps_before:
            event = resuming.shifted(event, self.steps_before)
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
                self._drop_notices(Topic.UNKNOWN_CARD)
            case events.FactsRecord():
                self.ranks[event.rank].add_facts(event)
            case events.Notice():
                self._add_notice(event)
            case events.Profile():
                self.ranks[event.rank].profiles[event.kind] = event
                if event.rank == self.lead_number:
                    self.profile_answers.append(event)
            case events.Failure():
                self.failures.append(event)
            case events.NonFinite():
                self.non_finite.append(event)
            case events.Account():
                self.accounts.append(event)
            case events.OomSnapshot():
                self.oom_snapshots[event.rank] = event
            case events.Origin():
                self.origins.append(event)
            case events.Mistake():
                self.mistakes.append(event)
            case events.Learning():
                self.learning.append(event)
            case events.Checksums():
                self.ranks[event.rank].checksums.setdefault(event.step, event)
            case events.Progress():
                self._add_progress(event)
            case events.Logged():
                self.reported.add(event)
            case events.Stopping():
                self.stopping = event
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

    def choose_lead(self) -> None:
        """In a pipeline only the last stage has a loss, and a node that is watched alone may lack rank 0."""
        if self.traits.has_worker:
            return

        def has_loss(rank: Rank) -> bool:
            return StepSeries.LOSS in rank.columns or StepSeries.LOSS_SHARE in rank.columns

        ranks = self.ranks
        self.lead_number = min(ranks, key=lambda n: (not has_loss(ranks[n]), not ranks[n].steps, n))
        if self.lead_number and 0 in ranks and not (ranks[0].device or ranks[0].steps):
            del ranks[0]

    def _add_steps(self, record: events.Steps) -> None:
        """Printed steps count only until the probe sends one. Then its steps replace them."""
        if record.from_log:
            if self.from_log is False:
                return
            self.from_log = True
        elif record.come_from_the_probe:
            if self.from_log:
                first = self.ranks[0]
                self.ranks[0] = Rank(
                    stage=first.stage,
                    device=first.device,
                    facts=first.facts,
                    speedups_by_time=first.speedups_by_time,
                )
            self.from_log = False
        rank = self.ranks[record.rank]
        known_columns = len(rank.columns)
        rank.add_steps(record, Source.LOG if record.from_log else self.traits.source)
        if len(rank.columns) > known_columns:
            self.choose_lead()
        if StepSeries.LOSS_SHARE in record.series and (group := rank.facts.loss_shared_by):
            self._add_up_shares(group)

    def _add_up_shares(self, group: list[int]) -> None:
        """Gives each rank of a group the whole loss of every new step that all have sent their share of."""
        if not all(number in self.ranks for number in group):
            return
        ranks = [self.ranks[number] for number in group]
        shares = [rank.series[StepSeries.LOSS_SHARE] for rank in ranks]
        steps, sums = shares[0].between(ranks[0].series[StepSeries.LOSS].end, ranks[0].steps)
        for share in shares[1:]:
            found, values = share.lookup(steps)
            with np.errstate(invalid="ignore"):
                steps, sums = steps[found], sums[found] + values
        if len(steps):
            for rank in ranks:
                rank.add_losses(steps.tolist(), sums.tolist())

    def _add_progress(self, record: events.Progress) -> None:
        self.progress[record.by] = record
        by = resuming.steps_before(self.progress) - self.steps_before
        if not by:
            return
        self.steps_before += by
        for rank in self.ranks.values():
            rank.shift(by)
        for series in self.reported.values():
            series.shift(by)
        self.failures = [resuming.shifted(record, by) for record in self.failures]
        self.non_finite = [resuming.shifted(record, by) for record in self.non_finite]
        self.origins = [resuming.shifted(record, by) for record in self.origins]
        self.stalls = [resuming.shifted(record, by) for record in self.stalls]
        self.learning = [resuming.shifted(record, by) for record in self.learning]

    def _drop_notices(self, topic: Topic) -> None:
        self.notices = [notice for notice in self.notices if notice.topic != topic]

    def _add_notice(self, notice: events.Notice) -> None:
        if notice.topic == Topic.NO_PROFILE:
            self.profile_answers.append(notice)
        if notice.topic == Topic.LOSS_SOURCE:
            self._drop_notices(Topic.LOSS_SOURCE)
        # Each rank may say the same.
        if all((notice.topic, notice.text) != (known.topic, known.text) for known in self.notices):
            self.notices.append(notice)
