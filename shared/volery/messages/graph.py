"""A graph: jobs that depend on each other by name, and are submitted together or not at all."""

import graphlib
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from volery import limits, submitter
from volery.messages.spec import (
    DEPENDENCY_FIELDS,
    Folder,
    JobId,
    JobSpec,
    Locale,
    Name,
    Text,
    Umask,
)
from volery.wire import Request

References = Annotated[tuple[JobId | Name, ...], Field(max_length=limits.DEPENDENCIES)]

_NAMES_SHOWN = 12


class GraphJob(JobSpec):
    """A job whose parents are names of jobs in the same graph, or ids of earlier ones."""

    after: References = ()  # type: ignore[assignment]
    after_any: References = ()  # type: ignore[assignment]
    after_failure: References = ()  # type: ignore[assignment]
    after_each: References = ()  # type: ignore[assignment]

    @property
    def named_parents(self) -> list[str]:
        given = (parent for field in DEPENDENCY_FIELDS for parent in getattr(self, field))
        return [parent for parent in given if isinstance(parent, str)]


class Graph(Request):
    """Jobs that are submitted together or not at all."""

    jobs: Annotated[list[GraphJob], Field(min_length=1, max_length=limits.JOBS_PER_GRAPH)]
    key: Annotated[Name, Field(max_length=limits.NAME_CHARACTERS - 10)] | None = None
    """An idempotency key: the same user's repeated request with it gives the same jobs."""
    submit_dir: Folder | None = None
    submit_path: Text | None = None
    umask: Umask | None = None
    locale: Locale = Field(default_factory=dict)
    """Like `submit_dir`, `submit_path` and `umask`, a default for the graph's jobs."""

    @model_validator(mode="after")
    def _check_keys_and_order(self) -> Self:
        for key, uses in Counter(job.key for job in self.jobs if job.key).items():
            if uses > 1:
                raise ValueError(f"jobs: {uses} of them have the key {key!r}")
        self.order()
        return self

    def spec_at(self, index: int, ids: Mapping[str, int]) -> JobSpec:
        """Return the job at `index` as a `JobSpec`, with `ids` in place of parents' names."""
        job = self.jobs[index]
        resolved: dict[str, Any] = {
            field: tuple(ids.get(parent, parent) for parent in getattr(job, field))
            for field in DEPENDENCY_FIELDS
        }
        resolved["key"] = job.key or (self.key and f"{self.key}#{index}")
        for field in submitter.FIELDS:
            if getattr(job, field) in (None, "", {}):
                resolved[field] = getattr(self, field)
        return JobSpec.model_construct(**dict(job) | resolved)

    def label_at(self, index: int) -> str:
        """Return what to call the job at `index` in an error message."""
        name = self.jobs[index].name
        return f"job {name}" if name else f"job number {index + 1} of the list"

    def order(self) -> list[int]:
        """Return the jobs' indices with parents first, and otherwise in the listed order."""
        parents = self._parents()
        try:
            graphlib.TopologicalSorter(dict(enumerate(parents))).prepare()
        except graphlib.CycleError as error:
            names = [str(self.jobs[index].name) for index in reversed(error.args[1])]
            shown = names if len(names) <= _NAMES_SHOWN else [*names[:_NAMES_SHOWN], "..."]
            raise ValueError(f"jobs: these wait for each other: {' -> '.join(shown)}") from None
        ordered: dict[int, None] = {}
        pending = list(reversed(range(len(parents))))
        while pending:
            if missing := [parent for parent in parents[pending[-1]] if parent not in ordered]:
                pending += reversed(missing)
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    def _parents(self) -> list[list[int]]:
        """Return the indices of each job's named parents. Raise if a name is not unique."""
        indices = {job.name: index for index, job in enumerate(self.jobs)}
        uses = Counter(job.name for job in self.jobs)
        for index, job in enumerate(self.jobs):
            for name in job.named_parents:
                if uses[name] != 1:
                    cause = "is the name of several jobs" if uses[name] else "is no job's name"
                    raise ValueError(f"{self.label_at(index)}: its parent {name!r} {cause}")
        return [[indices[name] for name in job.named_parents] for job in self.jobs]
