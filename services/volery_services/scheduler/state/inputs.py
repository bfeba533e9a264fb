"""Counts the bytes of jobs' `inputs`, which the scheduler holds in its memory."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from volery_services.scheduler.state.jobs import Job


@dataclass(slots=True)
class InputSizes:
    unfinished: Counter[str] = field(default_factory=Counter)
    ended: Counter[str] = field(default_factory=Counter)
    ended_jobs: dict[str, OrderedDict[int, int]] = field(default_factory=dict)
    """For each user, the sizes of their ended jobs' inputs, in the order of their ends."""

    def add(self, job: Job) -> None:
        """Count a job that has not ended, or no longer has."""
        if job.spec.inputs:
            self.unfinished[job.user] += job.spec.input_bytes

    def on_ended(self, job: Job) -> None:
        if job.spec.inputs:
            size = self.ended_jobs.setdefault(job.user, OrderedDict())[job.id] = (
                job.spec.input_bytes
            )
            self.unfinished[job.user] -= size
            self.ended[job.user] += size

    def remove_ended(self, job: Job) -> None:
        if job.spec.inputs:
            self.ended[job.user] -= self.ended_jobs[job.user].pop(job.id)
