"""Compares what jobs refer to with what a backup or a store holds. It does not use the bus."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from volery.messages.files import BlobKind
from volery.messages.status import JobState
from volery.messages.store_queries import BlobOwner
from volery_services.scheduler.api.store_queries import sent_with
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.jobs import Job

_OUTPUT = "output"


class Gap(NamedTuple):
    """Something that a job refers to, and that is not there."""

    job: int
    user: str
    what: str
    tasks: int

    def __str__(self) -> str:
        tasks = f" of {self.tasks:,} tasks" if self.tasks > 1 else ""
        return f"job {self.job} of {self.user}: {self.what}{tasks}"


class Inventory:
    """The names of blobs and output. They are kept in a temporary file: there can be millions."""

    def __init__(self) -> None:
        self._names = sqlite3.connect("", check_same_thread=False)
        self._names.execute(
            "CREATE TABLE held (kind, name, PRIMARY KEY (kind, name)) WITHOUT ROWID"
        )
        self._last_subject = ""

    def close(self) -> None:
        self._names.close()

    def add_blob(self, claim: BlobOwner) -> None:
        # The state says only that some rank of an attempt has results, so the token must do.
        name = claim.name.partition(".")[0] if claim.kind is BlobKind.RESULTS else claim.name
        self._add(claim.kind, f"{claim.user} {name}")

    def add_output(self, subject: str) -> None:
        """The attempt's token is one of the subject's parts, whichever stream it is from."""
        if subject != self._last_subject:
            self._last_subject = subject
            for part in subject.split(".")[2:]:
                self._add(_OUTPUT, part)

    def has_checkpoint(self, job: Job, refs: list[str]) -> bool:
        return all(self._has(BlobKind.CHECKPOINT, f"{job.user} {ref}") for ref in refs)

    def gaps(self, state: State) -> Iterator[Gap]:
        """Yield what is missing, first for the jobs that have yet to end."""
        for job in sorted(state.jobs.values(), key=lambda job: (job.ended_at is not None, job.id)):
            for what, tasks in Counter(self._missing(job)).items():
                yield Gap(job.id, job.user, what, tasks)

    def _missing(self, job: Job) -> Iterator[str]:
        may_run = job.ended_at is None or job.state is not JobState.COMPLETED
        sent = (f"{job.user} {digest}" for digest in sent_with(job.spec))
        if may_run and not all(self._has(BlobKind.SENT, name) for name in sent):
            yield "sent files" + (", without which it fails" if job.ended_at is None else "")
        for kept in () if job.spec.checkpoint_dir else job.checkpoints.values():
            if not self.has_checkpoint(job, kept[-1]):
                has_older = any(self.has_checkpoint(job, refs) for refs in kept[:-1])
                yield "the newer checkpoint" if has_older else "checkpoints"
        for position in range(len(job.table)):
            row = job.table[position]
            has_results = row.has_results and (row.ending or job.ended_at is not None)
            if has_results and not self._has(BlobKind.RESULTS, f"{job.user} {row.token}"):
                yield "results"
            if row.output_bytes and not self._has(_OUTPUT, row.token):
                yield "output"

    def _add(self, kind: str, name: str) -> None:
        self._names.execute("INSERT OR IGNORE INTO held VALUES (?, ?)", (str(kind), name))

    def _has(self, kind: str, name: str) -> bool:
        query = "SELECT 1 FROM held WHERE kind = ? AND name = ?"
        return bool(self._names.execute(query, (str(kind), name)).fetchone())
