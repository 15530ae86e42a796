"""The screen of a run's profiles: time by kind and by module, kernels, operators and Python calls."""

from typing import ClassVar, Literal

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gputui.events import Profile
from gputui.protocol.requests import ProfileKind
from gputui.report.panels.panel import View
from gputui.report.text.lines import Line, fit_parts, muted, strong, text
from gputui.report.views import profile as report
from gputui.runs.run import Run
from gputui.tui.keys import GENERAL, LIST, LOOK, RUN, KeyFooter, grouped
from gputui.tui.screens.filtered import FILTER, FilteredScreen
from gputui.tui.widgets.lines import Lines

Grouping = Literal["kinds", "names", "modules"]


class ProfileScreen(FilteredScreen):
    """Shows profiles. It answers with the kind of another profile to take, or None."""

    BINDINGS: ClassVar[list[BindingType]] = [
        *grouped(
            LOOK,
            Binding("n,tab", "next_view", "view", tooltip="Kernels, operators or Python"),
            Binding("k", "group('names')", "names", tooltip="The raw names, or back to the kinds"),
            Binding("m", "group('modules')", "modules", tooltip="The time by module, or back to the kinds"),
            Binding("g", "next_rank", "rank", tooltip="The next rank"),
        ),
        *grouped(
            LIST,
            Binding("enter,space", "fold", "open", tooltip="Open the kind, the numbered blocks or the call"),
            FILTER,
            Binding("s", "sort", "sort", tooltip="Sort by the next column"),
        ),
        *grouped(
            RUN,
            Binding("p", "leave('torch')", "again", tooltip="Profile the next steps with torch.profiler"),
            Binding("y", "leave('python')", "python", tooltip="Profile the next steps with pyinstrument"),
        ),
        Binding("escape", "back", "back", tooltip="Drop the filter, then go back", group=GENERAL),
    ]

    def __init__(self, run: Run, kind: ProfileKind = "torch") -> None:
        super().__init__()
        self.run = run
        self._usual_ms = report.usual_step_ms(run)
        self._rank = 0
        self._sorts = 0
        self._folded: set[int] = set()
        self._view = "python" if kind == "python" else self._views[0]
        self._grouping: Grouping = "kinds"
        self._kind: str | None = None
        """The kind that has been opened, whose names alone are listed."""
        self._merges_blocks = True
        self._split = Lines(self._split_lines, "A profiled step", classes="framed")

    def compose(self) -> ComposeResult:
        yield Lines(self._title, classes="bar")
        yield self._split
        yield self.rows
        yield self.filter
        yield KeyFooter()

    def on_mount(self) -> None:
        self.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        applies = {
            "next_view": len(self._views) > 1,
            "group": self._can_group and (parameters != ("modules",) or bool(self._profile.modules)),
            "sort": self._view != "python" and self._shown != "modules",
            "filter": self._view != "python",
            "fold": self._view == "python" or self._shown != "names",
            "next_rank": self._view != "python" and len(self._ranks) > 1,
            "leave": self.run.live,
        }
        return applies.get(action, True) and super().check_action(action, parameters)

    def redraw(self) -> None:
        self._split.display = self._view != "python"
        self.rows.border_title = f"{self._heading}, in ms a step"
        self.rows.border_subtitle = f"files in {self.run.folder.path.name}/profiles"
        self.refresh_bindings()
        super().redraw()

    def lines(self, cells: int) -> list[Line]:
        if self._view == "python":
            return report.tree(self._profile.calls, self._folded, cells)
        if self._shown == "kinds":
            return report.kinds_table(self._profile, cells)
        if self._shown == "modules":
            return report.modules_table(self._profile, cells, self.filter.value, merged=self._merges_blocks)
        kernels = self._view == "kernels"
        orders = report.orders(self._profile, kernels=kernels)
        order = orders[self._sorts % len(orders)]
        return report.operators(
            self._profile, cells, order, self.filter.value, kernels=kernels, kind=self._kind
        )

    def action_group(self, grouping: Grouping) -> None:
        self._show("kinds" if self._shown == grouping else grouping)

    def action_back(self) -> None:
        if self._kind and not self.filter.display:
            self._show("kinds")
        else:
            super().action_back()

    def action_next_view(self) -> None:
        views = self._views
        self._view = views[(views.index(self._view) + 1) % len(views)]
        self._sorts = 0
        self._show(self._grouping)

    def action_sort(self) -> None:
        self._sorts += 1
        self._grouping = "names"
        self.redraw()

    def action_fold(self) -> None:
        if self._view == "python":
            self._folded ^= set(report.unfolded(self._profile.calls, self._folded)[self.rows.cursor :][:1])
        elif self._shown == "modules":
            self._merges_blocks = not self._merges_blocks
        elif chosen := report.kinds(self._profile)[self.rows.cursor :]:
            self._show("names", chosen[0].kind)
        self.redraw()

    def action_next_rank(self) -> None:
        self._rank = next((rank for rank in self._ranks if rank > self._rank), 0)
        self.redraw()

    def _show(self, grouping: Grouping, kind: str | None = None) -> None:
        self._grouping = grouping
        self._kind = kind
        self.rows.cursor = 0
        if grouping == "kinds" and self._can_group:
            self.filter.value = ""
            self.filter.display = False
        self.redraw()

    @property
    def _can_group(self) -> bool:
        """The groups divide the kernels' time, or on a CPU the operators'."""
        return self._view != "python" and self._view == self._views[0]

    @property
    def _shown(self) -> Grouping:
        """A filter searches the names, as the kinds are too few to need one."""
        if not self._can_group or (self._grouping == "kinds" and self.filter.value):
            return "names"
        return self._grouping

    @property
    def _heading(self) -> str:
        view = self._view.capitalize()
        names = f"{view} for {self._kind}" if self._kind else view
        return {"kinds": f"{view} by kind", "modules": f"{view} by module", "names": names}[self._shown]

    @property
    def _ranks(self) -> list[int]:
        return sorted(number for number, rank in self.run.ranks.items() if "torch" in rank.profiles)

    @property
    def _views(self) -> list[str]:
        profiles = self.run.lead.profiles
        views = ["kernels"] if "torch" in profiles and profiles["torch"].has_kernels else []
        if "torch" in profiles:
            views.append("operators")
        if "python" in profiles:
            views.append("python")
        return views

    @property
    def _profile(self) -> Profile:
        if self._view == "python":
            return self.run.lead.profiles["python"]
        return self.run.ranks[self._rank].profiles["torch"]

    def _split_lines(self, cells: int) -> list[Line]:
        return report.split(self._profile, self._usual_ms, cells, View())

    def _title(self, cells: int) -> list[Line]:
        profile, world_size = self._profile, self.run.world_size
        parts = [
            strong("Profile", "accent"),
            text(self.run.meta.name),
            muted(report.steps_of(profile)),
            text(f"rank {profile.rank} of {world_size}") if world_size > 1 else [],
            *(
                strong(f"● {view}", "accent") if view == self._view else muted(f"○ {view}")
                for view in self._views
            ),
        ]
        return [fit_parts(parts, cells)]
