"""A user who keeps submitting through the faults, and notes all that Volery tells them."""

import itertools
import random
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.chaos import ledger
from benchmarks.chaos.history import Job, RecordedEnd
from volery import Client, VoleryError
from volery.messages.status import JobState

_SUBMIT_EVERY_S = 0.6
_LOOK_EVERY_S = 0.5
_OPEN_JOBS = 60
_LINES = {3: 6, 2_000: 3, 50_000: 1}  # With their weights: a small blob, one chunk, and three.
_REQUEUES = 100  # No retries, though: a fault that is charged to a job must show as its loss.


class _Shape(NamedTuple):
    name: str
    weight: int
    seconds: tuple[float, float]
    options: dict[str, Any]
    tasks: int = 1
    ranks: int = 1
    commits: int = 0


_SHAPES = (
    _Shape("short", 60, (0.0, 2.0), {}),
    _Shape("long", 20, (5.0, 25.0), {}, commits=3),
    _Shape("aged", 1, (70.0, 90.0), {}, commits=8),  # Old enough for a grace above the node's own.
    _Shape("array", 11, (0.5, 4.0), {"array": "0-4"}, tasks=5),
    _Shape("gang", 4, (3.0, 12.0), {"nodes": 2, "checkpoint_by": "all"}, ranks=2, commits=2),
    _Shape("ranks", 4, (3.0, 12.0), {"ranks": 3}, ranks=3),
)


class Workload:
    def __init__(self, client: Client, ledgers: Path, rng: random.Random) -> None:
        self.jobs: list[Job] = []
        self.open: dict[int, Job] = {}
        self._client = client
        self._cursor: str | None = None
        self._feed: defaultdict[str, list[tuple[int | None, str]]] = defaultdict(list)
        """The id and state in each change that the feed has shown, by the job's name."""
        self._ledgers = ledgers
        self._rng = rng

    def submit_until(self, stop: threading.Event) -> None:
        numbers = itertools.count(1)
        while not stop.wait(_SUBMIT_EVERY_S):
            if len(self.open) < _OPEN_JOBS:
                self._submit(next(numbers))

    def watch_until(self, stop: threading.Event) -> None:
        while not stop.wait(_LOOK_EVERY_S):
            for job in list(self.open.values()):
                if self._look_at(job):
                    del self.open[job.id]
            self._follow_feed()

    def audit(self) -> None:
        """With all faults healed, note each job's state, and fetch all that it made."""
        self._follow_feed()
        for job in self.jobs:
            if not self._look_at(job):
                job.complaint = job.complaint or f"stuck: {self._client.status(job.id).reason}"
            job.complaint = job.complaint or _fault_in(self._feed[job.name], job.id)
            if not job.complaint:
                job.output = b"".join(chunk.data for chunk in self._client.logs(job.id)).decode()
                job.results = self._fetch(job, checkpoint=False)
                job.checkpoint = self._fetch(job, checkpoint=True) if job.commits else {}

    def _follow_feed(self) -> None:
        for change in self._client.changes(self._cursor):
            self._feed[change.name].append((change.id, change.state))
            self._cursor = change.cursor

    def _fetch(self, job: Job, *, checkpoint: bool) -> dict[str, bytes]:
        """What cannot be fetched counts as missing, which the checker then reports."""
        with tempfile.TemporaryDirectory(dir=self._ledgers.parent) as folder:
            try:
                self._client.fetch(job.id, folder, checkpoint=checkpoint)
            except VoleryError as error:
                print(f"cannot fetch from {job.name}: {error}", flush=True)
            return ledger.files_in(Path(folder))

    def _submit(self, number: int) -> None:
        [shape] = self._rng.choices(_SHAPES, [shape.weight for shape in _SHAPES])
        name = f"{shape.name}-{number}"
        [lines] = self._rng.choices(list(_LINES), list(_LINES.values()))
        seconds = self._rng.uniform(*shape.seconds)
        command = ledger.command(self._ledgers, name, seconds, lines, shape.commits)
        fields = {"name": name, "requeues": _REQUEUES, **shape.options}
        if number % 2:
            job_id = self._client.submit(command, **fields)
        else:
            job_id = self._client.status(key=self._client.enqueue(command, **fields)).id
        job = Job(name, job_id, shape.tasks, shape.ranks, lines=lines, commits=shape.commits)
        self.jobs.append(job)
        self.open[job_id] = job

    def _look_at(self, job: Job) -> bool:
        """Note what Volery says of the job, and return whether that is its last word."""
        try:
            status = self._client.status(job.id)
        except VoleryError as error:
            if error.code != "not_found":
                raise
            job.complaint = error.message
            return True
        for attempt in status.attempts:
            if attempt.state is JobState.COMPLETED:
                job.ends.setdefault(attempt.task, RecordedEnd(attempt.attempt, time.time()))
        if status.name != job.name:
            job.complaint = f"its id now belongs to {status.name}"
        elif status.state.ended and status.state is not JobState.COMPLETED:
            job.complaint = f"{status.state}: {status.reason}"
        return status.state.ended


def _fault_in(changes: list[tuple[int | None, str]], job_id: int) -> str | None:
    """Describe a feed that does not show one job going from its queue to its only end."""
    ends = [state for _, state in changes if state not in ("queued", "scheduled", "running")]
    is_one_job = {shown for shown, _ in changes} == {job_id}
    has_repeats = any(one == other for one, other in itertools.pairwise(changes))
    if is_one_job and not has_repeats and changes[0][1] == "queued" and ends == ["completed"]:
        return None
    return f"its feed shows {changes}"
