"""The home screen's strip of live GPU readings, taken on a background thread."""

import threading
from typing import TYPE_CHECKING

from textual.message import Message
from textual.screen import Screen

from gputui.hardware import host
from gputui.hardware.gpus import find_gpus, installed_gpu
from gputui.protocol import resources
from gputui.report.text.lines import Line, muted, strong, text, wrap
from gputui.report.views.machine import CardReading, gpu_strip
from gputui.tui.widgets.lines import Lines
from gputui.units import GB, plural

if TYPE_CHECKING:
    from gputui.hardware.jobs import GpuJob

_INTERVAL_S = 1.0


class GpuStrip(Lines):
    class Read(Message):
        """Says that there are new readings."""

    def __init__(self) -> None:
        super().__init__(self._lines, "Machine", classes="framed")
        self.has_gpu: bool | None = None
        self.jobs: list[GpuJob] = []
        self._readings: list[CardReading] = []
        self._problem: str | None = None
        self._gone = threading.Event()

    def on_mount(self) -> None:
        # A daemon thread and not a worker, as an NVML call can block for good.
        self.call_after_refresh(threading.Thread(target=self._watch, args=(self.screen,), daemon=True).start)

    def on_unmount(self) -> None:
        self._gone.set()

    def _watch(self, screen: Screen[object]) -> None:
        from gputui.hardware.jobs import JobFinder

        gpus = find_gpus()
        finder = JobFinder(gpus.cards)
        self._problem = gpus.problem
        self.has_gpu = bool(gpus.cards) or installed_gpu() is not None or host.is_apple_silicon()
        while True:
            if screen.is_active or not self._readings:
                self._readings = [(card.info, card.sample()) for card in gpus.cards]
                self.post_message(self.Read())
                self.jobs = finder.jobs()  # After the cards are shown, as it may take longer.
                self.post_message(self.Read())
            if not gpus.cards or self._gone.wait(_INTERVAL_S):
                return

    def on_gpu_strip_read(self) -> None:
        self.redraw()

    def _lines(self, cells: int) -> list[Line]:
        if self._readings:
            return gpu_strip(self._readings, cells)
        if self.has_gpu is None:
            return [muted("Looking for GPUs…")]
        if self.has_gpu:
            return wrap(
                strong("No GPU readings. ", "warn") + text(f"{self._problem or 'NVML lists none'}."), cells
            )
        machine = f"{plural(resources.cores(), 'core')}, {resources.ram_bytes() / GB:.0f} GB of RAM"
        return wrap(strong("No GPU. ", "warn") + text("Presets run on the CPU: ") + muted(machine), cells)
