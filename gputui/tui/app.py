"""The app: its themes, its global keys, and the way from one screen to the next."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec.structs import replace
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.filter import LineFilter
from textual.screen import ModalScreen, Screen

from gputui.config.run_config import Config
from gputui.data.meta import Meta
from gputui.errors import UsageError
from gputui.protocol.requests import ProfileKind
from gputui.recorder import launch
from gputui.recorder.warm import WARM_WORKER
from gputui.report.text.lines import Line
from gputui.report.text.terminal import is_unicode
from gputui.runs.folder import DEFAULT_GRACE_S, RunFolder
from gputui.runs.run_list import RunList
from gputui.tui import keys, theme
from gputui.tui.screens.base import BaseScreen
from gputui.tui.screens.dialogs import KILL, Answer, ChoiceDialog, Dialog, help_for
from gputui.tui.screens.home import HomeScreen
from gputui.units import plural

if TYPE_CHECKING:
    from gputui.analysis.compare.goals import Goal
    from gputui.hardware.jobs import GpuJob
    from gputui.trials.lifecycle import SequentialTrials

_ASCII = theme.AsciiOnly()


class GpuTui(App[None]):
    TITLE = "gputui"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark", "help", "help", key_display="?", tooltip="Show all keys"),
        Binding("q,ctrl+c", "quit", "quit", tooltip="Quit, asking first about a live run"),
        Binding("ctrl+q", "quit", show=False, priority=True),
        Binding("t", "flip_theme", "theme", show=False, tooltip="Switch between dark and light"),
    ]

    def __init__(
        self,
        folder: RunFolder | None = None,
        *,
        device: str = "auto",
        screen: Callable[[], BaseScreen] | None = None,
    ) -> None:
        super().__init__()
        self.watched: list[RunFolder] = [folder] if folder else []
        """The runs that the app started or attached to. Quitting asks about those still live."""
        self._run_list = RunList()
        self._device = device
        self._first_screen = screen
        self.register_theme(theme.DARK)
        self.register_theme(theme.LIGHT)
        remembered = theme.remembered()
        self.theme = remembered if remembered in self.available_themes else theme.DARK.name

    def get_line_filters(self) -> Sequence[LineFilter]:
        # Textual draws on stderr.
        filters = super().get_line_filters()
        return filters if is_unicode(sys.__stderr__) else [*filters, _ASCII]

    def get_default_screen(self) -> HomeScreen:
        return HomeScreen(self._device, self._run_list)

    def on_mount(self) -> None:
        if self.watched:
            self.open_run(self.watched[0])
        elif self._first_screen:
            self.push_screen(self._first_screen())

    def on_unmount(self) -> None:
        WARM_WORKER.stop()

    def warm_up(self) -> None:
        """Starts the warm worker, unless its imports would take a core from a preset that is being timed."""
        if not any(folder.meta.config.traits.has_worker and folder.is_live() for folder in self.watched):
            WARM_WORKER.start()

    def run_again(self, meta: Meta, *, always_ask: bool = False, profile: ProfileKind | None = None) -> None:
        """Runs it with the same settings or, after asking, with a profile as well."""
        config, question = meta.config.without_repeats(), f"Run {meta.name} again?"
        if profile:
            config = config.with_profile(profile)
            question = f"Run {meta.name} again, with --profile {profile}?"
        start = partial(self.start_run, config, launch.LaunchOptions.repeating(meta))
        with self.showing_errors():
            launch.check_repeatable(meta.config)
            self._ask_to_start(question, [meta], start, always_ask=always_ask or profile is not None)

    def run_faster(self, meta: Meta) -> None:
        """Asks, and then runs a stored command again with --speedups auto."""
        config = meta.config.without_repeats().with_auto()
        start = partial(self.start_run, config, launch.LaunchOptions.repeating(meta))
        with self.showing_errors():
            launch.check_repeatable(meta.config)
            self._ask_to_start(
                f"Run {meta.name} again, with --speedups auto?", [replace(meta, config=config)], start
            )

    def run_trials(self, trials: "SequentialTrials", repeated: Sequence[Meta]) -> None:
        """Starts trials that repeat stored runs."""
        from gputui.tui.screens.trials import TrialsScreen

        question = f"Start {plural(trials.total or 0, 'run')}?"
        self._ask_to_start(question, repeated, lambda: self.push_screen(TrialsScreen(trials)))

    def tune(self, meta: Meta) -> None:
        """Asks, and then tunes the command of a stored run."""
        from gputui.protocol.speedups import DEFAULT_BUDGET_MINUTES
        from gputui.recorder.job import trial_guard
        from gputui.report.views.source import rerun_details
        from gputui.trials.tune.tuner import Tuner
        from gputui.tui.screens.tune import TuneScreen

        def start(answer: str) -> None:
            tuner = Tuner(meta.config, launch.LaunchOptions.repeating(meta), lowers_precision=answer == "l")
            self.push_screen(TuneScreen(tuner))

        question = (
            f"Tune {meta.name}? That starts it many times, for {DEFAULT_BUDGET_MINUTES} minutes at most. "
            "What the trials write is thrown away."
        )
        answers = {"y": "tune it", "l": "also try tf32 and bf16, which lower the precision"}
        with self.showing_errors():
            launch.check_repeatable(meta.config)
            trial_guard.can_confine(may_go_without=False)
            self.ask(question, answers, start, partial(rerun_details, [meta]))

    def _ask_to_start(
        self, question: str, metas: Sequence[Meta], start: Callable[[], object], *, always_ask: bool = False
    ) -> None:
        """A user's command may overwrite files or take cards that are in use, so it is shown first."""
        from gputui.report.views.source import rerun_details

        commands = [meta for meta in metas if meta.config.command]
        if commands or always_ask:
            details = partial(rerun_details, commands) if commands else None
            self.ask(question, {"y": "start, with the same settings"}, lambda _: start(), details)
        else:
            start()

    def compare(self, folders: list[RunFolder], *, singly: bool = False, by: "Goal | None" = None) -> None:
        """Opens the Compare screen.

        The repeats of a sweep's variant count as one, unless that would leave nothing to compare.
        """
        from gputui.report.panels.overlays import MAX_CURVES
        from gputui.runs.groups import grouped
        from gputui.tui.screens.compare import CompareScreen

        with self.showing_errors():
            groups = grouped(folders, singly=singly)
            if len(groups) < 2 and not singly:
                groups = grouped(folders, singly=True)
            if 2 <= len(groups) <= MAX_CURVES:
                self.push_screen(CompareScreen(groups, by))
            else:
                self.notify(f"Mark from 2 to {MAX_CURVES} runs with Space.")

    def start_run(self, config: Config, options: launch.LaunchOptions = launch.DEFAULT_OPTIONS) -> None:
        with self.showing_errors():
            folder = launch.start(config, options, stdin="typed")
            self.watched.append(folder)
            while len(self.screen_stack) > 1:
                self.pop_screen()
            self.open_run(folder)

    def attach(self, job: "GpuJob") -> None:
        """Starts to watch one of the processes that the home screen lists."""
        from gputui.config.resolve import for_process
        from gputui.recorder.attached.target import describe
        from gputui.report.views.machine import why_not_watchable

        with self.showing_errors():
            if job.owner is None:
                raise UsageError(why_not_watchable(job))
            process = describe(job.owner.pid)
            if not process.is_same(job.owner.pid, job.owner.started):
                raise UsageError(f"Process {process.pid} has ended, and another has its id now.")
            self.start_run(for_process(process))

    def open_run(self, folder: RunFolder) -> None:
        # Imported late, so that the home screen does not wait for numpy and plotext.
        from gputui.runs.run import Run
        from gputui.tui.screens.live import LiveScreen

        self._run_list.release()
        with self.showing_errors():
            run = Run(folder)
            if run.live and all(folder.path != other.path for other in self.watched):
                self.watched.append(folder)
            self.push_screen(LiveScreen(run))

    def ask(
        self,
        question: str,
        answers: dict[str, str],
        on_answer: Callable[[str], object],
        details: Callable[[int], list[Line]] | None = None,
    ) -> None:
        """`answers` says what each key does. `on_answer` gets the key."""
        self.open_dialog(ChoiceDialog(question, answers, details), on_answer)

    def open_dialog(self, dialog: Dialog[Answer], on_answer: Callable[[Answer], object]) -> None:
        """`on_answer` is not called if the user cancels."""

        def closed(answer: Answer | None) -> None:
            if answer is not None:
                on_answer(answer)

        self.push_screen(dialog, closed)

    def show_error(self, error: object) -> None:
        self.notify(str(error), severity="error", markup=False, timeout=10)

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        """Shows a UsageError as a notification, and goes on after the block."""
        try:
            yield
        except UsageError as error:
            self.show_error(error)

    async def action_quit(self) -> None:
        if isinstance(self.screen, ChoiceDialog):
            return
        if any(isinstance(screen, BaseScreen) and screen.intercept_quit() for screen in self.screen_stack):
            return
        if live := [folder for folder in self.watched if folder.is_live()]:
            what = f"{live[0].meta.name} is" if len(live) == 1 else f"{plural(len(live), 'run')} are"
            answers = {"d": "detach: quit, and let it go on", "s": "stop it, and quit"}
            if all(folder.meta.config.traits.is_attached for folder in live):
                answers = {"d": "quit, and go on recording", "s": "stop watching, and quit; the job goes on"}
            self.ask(f"{what} still going.", answers, partial(self._answer_to_quit, live))
        else:
            self.exit()

    def _answer_to_quit(self, live: list[RunFolder], answer: str) -> None:
        if answer == "d":
            self.exit()
        elif answer == "k":
            for folder in live:
                self.stop_run(folder, grace_s=0)
        elif all(self.stop_run(folder) for folder in live):
            self.set_interval(0.1, lambda: None if any(folder.is_live() for folder in live) else self.exit())
            if not all(folder.meta.config.traits.is_attached for folder in live):
                question = f"Stopping. A command gets {DEFAULT_GRACE_S:g} s to save and leave."
                answers = {"k": KILL, "d": "quit now, and let it finish"}
                self.ask(question, answers, partial(self._answer_to_quit, live))

    def stop_run(self, folder: RunFolder, grace_s: float = DEFAULT_GRACE_S) -> bool:
        with self.showing_errors():
            folder.request_stop(grace_s)
            return True
        return False

    def action_command_palette(self) -> None:
        from gputui.tui.screens.palette import Palette

        if not any(isinstance(screen, Palette) for screen in self.screen_stack):
            self.push_screen(Palette())

    def action_help(self) -> None:
        if not isinstance(self.screen, ModalScreen):
            self.push_screen(help_for(self.screen))

    def action_flip_theme(self) -> None:
        self.theme = (theme.LIGHT if self.current_theme.dark else theme.DARK).name
        theme.remember(self.theme)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """The palette's commands: what the keys of the screen do."""
        for action in keys.explained_actions(screen):
            run = partial(self.run_action, action.binding.action, action.node)
            yield SystemCommand(action.binding.tooltip, " ".join(action.keys), run)
