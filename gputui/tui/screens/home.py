"""The home screen: the machine, its jobs, the presets and the latest runs."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll

from gputui import __version__
from gputui.config import presets
from gputui.config.run_config import Config
from gputui.errors import UsageError
from gputui.hardware import host
from gputui.plaintext import plain
from gputui.report.text.lines import Line, gap, hanging, muted, spread, strong, text, wrap
from gputui.report.views import listings
from gputui.runs.run_list import RunList
from gputui.tui.keys import LOOK, RUN, KeyFooter, grouped
from gputui.tui.screens.base import BaseScreen
from gputui.tui.widgets.gpu_strip import GpuStrip
from gputui.tui.widgets.lines import Lines
from gputui.tui.widgets.options import PresetList
from gputui.tui.widgets.panel import RunCharts

if TYPE_CHECKING:
    from gputui.tui.widgets.jobs import JobList

_MAX_CHARTED_STEPS = 20_000
_RECENT_COMMANDS = 8


class HomeScreen(BaseScreen):
    CSS_PATH = None
    BINDINGS: ClassVar[list[BindingType]] = [
        *grouped(
            RUN,
            # Without priority, or it would overtake an arrow in the same burst and take the wrong row.
            Binding("enter", "start", "start", tooltip="Start the preset"),
            Binding("enter", "watch", "watch", tooltip="Watch the job, without touching it"),
            Binding("e", "edit", "edit", tooltip="Edit the preset's settings"),
            # With priority, so that keys which arrive in the same burst are typed and not taken as commands.
            Binding("c", "command", "command", priority=True, tooltip="Type a command, or pick a recent one"),
        ),
        *grouped(
            LOOK,
            Binding("j", "jobs", "jobs", tooltip="Go to the GPUs' jobs, or back to the presets"),
            Binding("r", "runs", "runs", tooltip="Open the list of all runs"),
            Binding("l", "last", "last run", tooltip="Open the latest run"),
        ),
    ]

    def __init__(self, device: str, run_list: RunList) -> None:
        super().__init__()
        self._device = device
        self._names = list(presets.available())
        self._changes: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._hints: dict[str, str] = {}
        self._run_list = run_list
        self._strip = GpuStrip()
        self._jobs: JobList | None = None
        self._last_run = RunCharts(2)
        self._list = PresetList(*(Text(plain(name), no_wrap=True) for name in self._names), classes="framed")
        self._details = VerticalScroll(Lines(self._describe), id="details", classes="framed")
        self._described: tuple[Config | UsageError, str | None] = (UsageError(), None)

    def compose(self) -> ComposeResult:
        brand = strong("gputui", "accent") + gap(2) + muted("Does training work here, and how fast?")
        yield Lines(lambda cells: [spread(brand, muted(__version__), cells)], classes="bar")
        yield self._strip
        self._list.border_title = "Presets"
        yield Horizontal(self._list, Vertical(self._details, self._last_run), id="chooser")
        yield Lines(self._runs, "Latest runs", id="latest", classes="framed")
        yield KeyFooter()

    def on_mount(self) -> None:
        self._list.highlighted = 0
        self.set_interval(2, self._poll)

    def on_screen_resume(self) -> None:
        self._after_the_frame(self._poll)

    def on_option_list_option_highlighted(self) -> None:
        self._after_the_frame(self._select)

    def on_gpu_strip_read(self) -> None:
        if self._described[1] != self._kind:
            self._select()
        if self._strip.jobs or self._jobs:
            self._show_jobs()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        on_jobs = self._jobs is not None and self.focused is self._jobs
        applies = {
            "start": not on_jobs,
            "edit": not on_jobs,
            "watch": on_jobs,
            "jobs": self.has_class("-jobs"),
        }
        return applies.get(action, True)

    def action_jobs(self) -> None:
        self.set_focus(self._list if self.focused is self._jobs else self._jobs)

    def action_watch(self) -> None:
        if self._jobs and (job := self._jobs.chosen):
            self._run_list.refresh()
            if folder := self._jobs.run_of(job):
                self.gputui.open_run(folder)
            else:
                self.gputui.attach(job)

    def action_command(self) -> None:
        from gputui.tui.screens.command import CommandDialog

        self._run_list.refresh()
        dialog = CommandDialog(self._run_list.recent_commands(_RECENT_COMMANDS))
        self.gputui.open_dialog(dialog, lambda typed: self.gputui.start_run(*typed))

    def action_start(self) -> None:
        self._select()
        config = self._described[0]
        if isinstance(config, UsageError):
            self.gputui.show_error(config)
        else:
            self.gputui.start_run(config)

    def action_edit(self) -> None:
        from gputui.tui.screens.edit_preset import EditScreen

        name = self._chosen

        def keep(changes: dict[str, str]) -> None:
            self._changes[name] = changes
            self._select()

        with self.gputui.showing_errors():
            self.gputui.open_dialog(EditScreen(presets.load(name), self._changes[name], self._kind), keep)

    def action_runs(self) -> None:
        from gputui.tui.screens.runs import RunsScreen

        self.app.push_screen(RunsScreen(self._run_list))

    def action_last(self) -> None:
        if self._run_list.runs:
            self.gputui.open_run(self._run_list.runs[0][0])
        else:
            self.notify("There are no runs yet.")

    @property
    def _chosen(self) -> str:
        return self._names[self._list.highlighted or 0]

    @property
    def _kind(self) -> str:
        """The kind of device that a run will most likely take."""
        return "cpu" if self._device == "cpu" or self._strip.has_gpu is False else "gpu"

    def _after_the_frame(self, work: Callable[[], None]) -> None:
        """Runs `work` after the next frame, so that the first does not wait for presets and runs."""
        self.call_after_refresh(self.set_timer, 0.01, work)

    def _poll(self) -> None:
        if self.is_active:
            self._run_list.refresh()
            self.query_one("#latest", Lines).redraw()
            self._show_last_run()
            self.gputui.warm_up()

    def _show_jobs(self) -> None:
        """The list is made when there is a first job, so that the first frame does not wait for it."""
        from gputui.tui.widgets.jobs import JobList

        jobs = self._strip.jobs
        if self._jobs is None:
            self._jobs = JobList(self._run_list)
            self.mount(self._jobs, after=self._strip)
        # A list that has the focus stays, or an Enter that was meant for a job would start a preset.
        is_shown = bool(jobs) or self.focused is self._jobs
        self._jobs.show(jobs)
        if is_shown != self.has_class("-jobs"):
            self.set_class(is_shown, "-jobs")
            self.refresh_bindings()
            self.query_one("#latest", Lines).redraw()

    def _select(self) -> None:
        from gputui.config.resolve import editable, resolve

        try:
            preset = presets.load(self._chosen)
            self._described = (
                resolve(preset, self._changes[self._chosen], self._device, self._kind == "cpu"),
                self._kind,
            )
            self._hints = {key: field.hint for key, field in editable(preset).items()}
        except UsageError as error:
            self._described = error, self._kind
        self._details.border_title = Text(plain(self._chosen))
        self._details.border_subtitle = "CPU settings" if self._kind == "cpu" else ""
        self._details.query_one(Lines).redraw()
        self._show_last_run()

    def _show_last_run(self) -> None:
        """Charts the chosen preset's last run, if there is room and it is short enough to be read at once."""
        for folder, verdict in self._run_list.runs if self.has_class("-tall") else []:
            if verdict.config.preset == self._chosen and verdict.status != "running":
                self._last_run.show(folder if 0 < verdict.metrics.steps <= _MAX_CHARTED_STEPS else None)
                return
        self._last_run.show(None)

    def _describe(self, cells: int) -> list[Line]:
        config = self._described[0]
        if isinstance(config, UsageError):
            return wrap(text(str(config), "bad"), cells)
        warning = host.ram_warning(config.cpu_ram_gb) if self._kind == "cpu" else None
        lines = [*hanging(strong("! ", "warn"), text(warning, "warn"), cells), []] if warning else []
        is_large = self.has_class("-tall") and self.has_class("-wide")
        variant, changed = config.for_device(self._kind), self._changes[self._chosen]
        return lines + listings.preset_summary(variant, changed, self._hints if is_large else {}, cells)

    def _runs(self, cells: int) -> list[Line]:
        tall = self.has_class("-tall")
        count = (6 if tall else 3) - (2 if self.has_class("-jobs") else 0)
        verdicts = [verdict for _, verdict in self._run_list.runs[:count]]
        return (
            listings.runs(verdicts, cells, heads=tall) if verdicts else [muted("None yet. Enter starts one.")]
        )
