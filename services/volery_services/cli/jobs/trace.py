"""Reads a trace in the Standard Workload Format of the Parallel Workloads Archive."""

import gzip
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from volery import limits
from volery.errors import VoleryError
from volery_services.scheduler.replay import TraceJob

_FIELDS = 18
_SUBMITTED, _RUN, _CPUS_GIVEN, _CPUS_ASKED, _TIME_ASKED, _USER = 1, 3, 4, 7, 8, 11
_SIZE = re.compile(r";\s*(MaxProcs|MaxNodes)\s*:\s*([1-9][0-9]{0,8})\b")
_MAX_NUMBER = 1e11


@dataclass
class Trace:
    jobs: list[TraceJob] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    incomplete: int = 0
    """How many records lack a submit time, run time or CPUs, like jobs cancelled unstarted."""

    @property
    def cpus(self) -> int:
        stated = self.sizes.get("MaxProcs") or self.sizes.get("MaxNodes")
        return stated or max(job.cpus for job in self.jobs)


def read(path: Path) -> Trace:
    trace = Trace()
    for number, line in enumerate(_lines(path), start=1):
        if number > limits.TRACE_LINES or len(line) > limits.TRACE_LINE_CHARACTERS:
            limit = f"{limits.TRACE_LINES:,} lines of {limits.TRACE_LINE_CHARACTERS:,} characters"
            raise VoleryError("too_large", f"{path}, line {number}: the limit is {limit}")
        if size := _SIZE.match(line.strip()):
            trace.sizes[size[1]] = int(size[2])
        elif fields := line.partition(";")[0].split():
            try:
                job = _job(fields)
            except ValueError as error:
                raise VoleryError("invalid", f"{path}, line {number}: {error}") from None
            trace.jobs += [job] if job else []
            trace.incomplete += job is None
    if not trace.jobs:
        raise VoleryError("invalid", f"{path} has no job with a run time and CPUs")
    trace.jobs.sort(key=lambda job: job.submitted_at)
    return trace


def _lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # Old traces have names in Latin-1 in their comments.
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield from iter(lambda: file.readline(limits.TRACE_LINE_CHARACTERS + 1), "")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise VoleryError("invalid", f"{path} is not a whole gzip file: {error}") from None


def _job(fields: list[str]) -> TraceJob | None:
    if len(fields) != _FIELDS:
        raise ValueError(f"expected {_FIELDS} numbers with spaces between, and found {len(fields)}")
    submitted_at, run_s, limit_s = (_number(fields, at) for at in (_SUBMITTED, _RUN, _TIME_ASKED))
    asked = _number(fields, _CPUS_ASKED)
    cpus = math.ceil(asked if asked > 0 else _number(fields, _CPUS_GIVEN))
    if submitted_at < 0 or run_s < 0 or cpus <= 0:
        return None
    if not 1 <= limit_s <= limits.DURATION_S:
        return TraceJob(submitted_at, run_s, cpus, None, fields[_USER])
    return TraceJob(submitted_at, min(run_s, limit_s), cpus, limit_s, fields[_USER])


def _number(fields: list[str], at: int) -> float:
    if not re.fullmatch(r"[-+]?[0-9]{1,15}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?", fields[at]):
        raise ValueError(f"field {at + 1} is {fields[at]!r:.40}, not a number")
    if (number := float(fields[at])) > _MAX_NUMBER:
        raise ValueError(f"field {at + 1} is over {_MAX_NUMBER:g}")
    return number
