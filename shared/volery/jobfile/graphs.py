"""Validates all the jobs of a graph, and only then uploads their inputs and encodes the request."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from volery import limits
from volery.draft import Draft, Packer, as_sent, new_key, prefix_errors
from volery.errors import VoleryError
from volery.jobfile import reading
from volery.messages.graph import Graph, GraphJob
from volery.submitter import surroundings
from volery.wire import build


class GraphDraft(NamedTuple):
    drafts: list[Draft]
    titles: list[str]
    """The name of each job in error messages."""
    shared: dict[str, Any]
    """The fields of the `Graph` other than its jobs."""

    @classmethod
    def of(
        cls, jobs: str | os.PathLike[str] | Iterable[Mapping[str, Any]], key: str | None
    ) -> Self:
        if not isinstance(jobs, str | os.PathLike):
            return cls._checked(list(jobs), key, file=None)
        with prefix_errors(jobs):
            return cls._checked(reading.read(Path(jobs)), key, Path(jobs))

    @classmethod
    def _checked(cls, jobs: Any, key: str | None, file: Path | None) -> Self:
        if len(jobs) > limits.JOBS_PER_GRAPH:
            cause = f"{len(jobs):,} jobs are over the limit of {limits.JOBS_PER_GRAPH:,}"
            raise VoleryError("too_large", cause)
        folder = reading.folder_of(file) if file else Path.cwd()
        titles = [reading.title_of(job, position) for position, job in enumerate(jobs)]
        drafts, size = [], 0
        for job, title in zip(jobs, titles, strict=True):
            with prefix_errors(title):
                if not isinstance(job, Mapping):
                    raise VoleryError("invalid", "expected a dict of the arguments of `submit`")
                drafts.append(Draft.of(job, GraphJob, folder, strict=False if file else None))
                size += len(as_sent(drafts[-1].spec))
            _check_size(size)
        shared = {"key": new_key() if key is None else key, **surroundings(folder)}
        build(Graph, jobs=[draft.spec for draft in drafts], **shared)
        return cls(drafts, [f"{file}: {title}" if file else title for title in titles], shared)

    async def pack(self, packer: Packer) -> bytes:
        jobs = []
        for draft, title in zip(self.drafts, self.titles, strict=True):
            with prefix_errors(title):
                jobs.append(await packer.pack(draft))
        payload = as_sent(build(Graph, jobs=jobs, **self.shared))
        _check_size(len(payload))
        return payload


def _check_size(size: int) -> None:
    if size > limits.MESSAGE_BYTES:
        cause = f"as JSON, the jobs take over the limit of {limits.MESSAGE_BYTES:,} bytes"
        raise VoleryError("too_large", cause)
