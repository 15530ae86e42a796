"""The home screen's list of the processes on the GPUs."""

from gputui.hardware.jobs import GpuJob
from gputui.report.text.lines import Line
from gputui.report.views.machine import job_rows
from gputui.runs.folder import RunFolder
from gputui.runs.run_list import RunList, run_of_process
from gputui.tui.widgets.rows import Rows


class JobList(Rows):
    def __init__(self, run_list: RunList) -> None:
        super().__init__(self._draw, id="jobs", marks_always=False)
        self._run_list = run_list
        self._jobs: list[GpuJob] = []

    @property
    def chosen(self) -> GpuJob | None:
        return self._jobs[self.cursor] if self.cursor < len(self._jobs) else None

    def run_of(self, job: GpuJob) -> RunFolder | None:
        return run_of_process(job.owner, self._run_list.runs) if job.owner else None

    def show(self, jobs: list[GpuJob]) -> None:
        """The cursor stays on its process, as others come and go."""
        places = [_identity(job) for job in jobs]
        if self.chosen and _identity(self.chosen) in places:
            self.cursor = places.index(_identity(self.chosen))
        self._jobs = jobs
        self.styles.height = len(jobs) + 3
        self.border_title = f"Jobs on the GPUs: {len(jobs)}"
        self._hint()
        self.reload()

    def on_focus(self) -> None:
        self._hint()

    def on_blur(self) -> None:
        self._hint()

    def _hint(self) -> None:
        self.border_subtitle = "enter watch" if self.screen.focused is self else "j choose"

    def _draw(self, cells: int) -> list[Line]:
        names = [run.meta.name if (run := self.run_of(job)) else None for job in self._jobs]
        return job_rows(self._jobs, names, cells)


def _identity(job: GpuJob) -> tuple[int | None, int | None]:
    return job.gpu, job.owner.pid if job.owner else job.nvml_pid
