"""Jobs that name each other, and are submitted together or not at all."""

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
    """The request of `volery.api.<user>.graph`."""

    jobs: Annotated[list[GraphJob], Field(min_length=1, max_length=limits.JOBS_PER_GRAPH)]
    key: Annotated[Name, Field(max_length=limits.NAME_CHARACTERS - 10)] | None = None
    """A resend by the same user with the same key gives the same jobs."""
    submit_dir: Folder | None = None
    submit_path: Text | None = None
    umask: Umask | None = None
    locale: Locale = Field(default_factory=dict)
    """This and the three fields before it are for the jobs that do not set them."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, uses in Counter(job.key for job in self.jobs if job.key).items():
            if uses > 1:
                raise ValueError(f"jobs: {uses} of them have the key {key!r}")
        self.order()
        return self

    def spec_at(self, place: int, ids: Mapping[str, int]) -> JobSpec:
        """A job as if it were submitted alone, given the ids of the jobs that it names."""
        job = self.jobs[place]
        settled: dict[str, Any] = {
            field: tuple(ids.get(parent, parent) for parent in getattr(job, field))
            for field in DEPENDENCY_FIELDS
        }
        settled["key"] = job.key or (self.key and f"{self.key}#{place}")
        for field in submitter.FIELDS:
            if getattr(job, field) in (None, "", {}):
                settled[field] = getattr(self, field)
        return JobSpec.model_construct(**dict(job) | settled)

    def label_at(self, place: int) -> str:
        name = self.jobs[place].name
        return f"job {name}" if name else f"job number {place + 1} of the list"

    def order(self) -> list[int]:
        """The places of the jobs in the list, each after its parents and otherwise as listed."""
        parents = self._parents()
        try:
            graphlib.TopologicalSorter(dict(enumerate(parents))).prepare()
        except graphlib.CycleError as error:
            names = [str(self.jobs[place].name) for place in reversed(error.args[1])]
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
        places = {job.name: place for place, job in enumerate(self.jobs)}
        uses = Counter(job.name for job in self.jobs)
        for place, job in enumerate(self.jobs):
            for name in job.named_parents:
                if uses[name] != 1:
                    cause = "is the name of several jobs" if uses[name] else "is no job's name"
                    raise ValueError(f"{self.label_at(place)}: its parent {name!r} {cause}")
        return [[places[name] for name in job.named_parents] for job in self.jobs]
