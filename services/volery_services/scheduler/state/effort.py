"""What a job gained by running side by side. `docs/monitoring.md` says what the figures mean."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from volery.messages.status import JobState

if TYPE_CHECKING:
    from volery_services.scheduler.state.jobs import Attempt, Job


@dataclass(slots=True)
class Effort:
    """Part of the snapshot's format. Its workers are an array's tasks, or else a gang's ranks."""

    work_s: float = 0
    """How long one worker would have taken over what has completed."""
    active_s: float = 0
    """For how long anything of the job has been placed, up to `at`."""
    at: float = 0
    workers: int = 0
    most_workers: int = 0

    @property
    def speedup(self) -> float | None:
        if not (self.work_s and self.active_s):
            return None
        return round(min(self.work_s / self.active_s, self.most_workers), 3)

    @property
    def efficiency(self) -> float | None:
        return self.speedup and round(self.speedup / self.most_workers, 3)

    def on_placed(self, job: "Job", at: float) -> None:
        self._recount(job, at)

    def on_over(self, job: "Job", attempt: "Attempt", at: float) -> None:
        """A rank is placed for the whole run even if it only waits, so its CPU time counts."""
        self._recount(job, at)
        if not (attempt.outcome and attempt.outcome.state is JobState.COMPLETED):
            return
        if job.size > 1:
            self.work_s += attempt.seated_s(at)
        else:
            self.work_s += sum(end.cpu_s for end in attempt.ends) / job.spec.cpus

    def _recount(self, job: "Job", at: float) -> None:
        self.active_s += at - self.at if self.workers else 0
        self.workers = job.seats * (1 if job.size > 1 else job.spec.rank_count)
        self.most_workers, self.at = max(self.most_workers, self.workers), at
