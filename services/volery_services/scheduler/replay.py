"""Runs a recorded workload through the scheduler's core, for `volery simulate`.

The recorded machine becomes a single node, and each job a single rank with all the job's CPUs.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from volery.messages.profile import Profile, Sharing
from volery.messages.protocol import (
    Cause,
    Join,
    RankEnd,
    RankReport,
    RankStart,
    StatusReport,
    rank_key,
)
from volery.messages.spec import JobSpec
from volery.wire import Message
from volery_services.scheduler.core import HighWaterMark, Scheduler
from volery_services.scheduler.lifecycle import admission
from volery_services.scheduler.state import facts, resources
from volery_services.scheduler.state.cluster import State
from volery_services.scheduler.state.rules import Rules

_NODE = "machine"
_SLOWDOWN_FROM_S = 10.0
_START, _END = RankStart(), RankEnd(cause=Cause.EXIT, exit_code=0)


class TraceJob(NamedTuple):
    """One job of a trace. `run_s` is its real run time, which the scheduler is not told."""

    submitted_at: float
    run_s: float
    cpus: int
    limit_s: float | None
    user: str


class ReplayFigures(Message):
    jobs: int
    mean_wait_s: float
    max_wait_s: float
    mean_bounded_slowdown: float
    utilisation: float


def figures(jobs: Sequence[TraceJob], cpus: int, rules: Rules) -> ReplayFigures:
    """Replay the jobs and summarise their waits. They must be sorted by time and fit in `cpus`."""
    waits, slowdown, work, last_end = [], 0.0, 0.0, 0.0
    for job, started_at in starts(jobs, cpus, rules):
        waits.append(wait_s := started_at - job.submitted_at)
        slowdown += max(1, (wait_s + job.run_s) / max(job.run_s, _SLOWDOWN_FROM_S))
        work += job.run_s * job.cpus
        last_end = max(last_end, started_at + job.run_s)
    return ReplayFigures(
        jobs=len(waits),
        mean_wait_s=sum(waits) / len(waits),
        max_wait_s=max(waits),
        mean_bounded_slowdown=slowdown / len(waits),
        utilisation=work and work / cpus / (last_end - jobs[0].submitted_at),
    )


def starts(jobs: Sequence[TraceJob], cpus: int, rules: Rules) -> Iterator[tuple[TraceJob, float]]:
    """Replay the jobs, and yield each one with the time at which it starts."""
    numbers = itertools.count(1)
    scheduler = _scheduler_with(cpus, rules, numbers)
    head, arrived = scheduler.state.head, 0
    ends: list[tuple[float, str]] = []
    while ends or arrived < len(jobs):
        next_arrival = jobs[arrived].submitted_at if arrived < len(jobs) else math.inf
        scheduler.advance(now := min(next_arrival, ends[0][0] if ends else math.inf))
        while ends and ends[0][0] <= now:
            ended = [RankReport(key=heapq.heappop(ends)[1], start=_START, end=_END)]
            report = StatusReport(epoch=1, number=next(numbers), version=head.position, ranks=ended)
            scheduler.on_report(_NODE, report)
        while arrived < len(jobs) and jobs[arrived].submitted_at <= now:
            admission.submit(scheduler.ledger, jobs[arrived].user, _spec_of(jobs[arrived]))
            arrived += 1
        for placed in _placements(scheduler):
            job = jobs[placed.job - 1]
            heapq.heappush(ends, (now + job.run_s, rank_key(placed.token, 0)))
            yield job, now


def _scheduler_with(cpus: int, rules: Rules, numbers: Iterator[int]) -> Scheduler:
    scheduler = Scheduler(State(), rules, lambda: f"{next(numbers):016x}", HighWaterMark(), now=0)
    profile = Profile(
        host=_NODE, address=_NODE, millicpus=1000 * cpus, memory_bytes=1, sharing=Sharing.TRUSTED
    )
    join = Join(identity="0" * 16, run="0" * 16, last_epoch=0, sent_at=0, profile=profile)
    scheduler.on_join(_NODE, join)
    load = scheduler.state.loads[_NODE]  # It stands for many nodes, so lift its rank limit.
    load.offered = {**load.offered, resources.RANKS: cpus}
    load.free, load.drained = dict(load.offered), dict(load.offered)
    return scheduler


def _spec_of(job: TraceJob) -> JobSpec:
    limit = None if job.limit_s is None else timedelta(seconds=job.limit_s)
    return JobSpec(command=("job",), cpus=job.cpus, time=limit)


def _placements(scheduler: Scheduler) -> Iterator[facts.Placed]:
    has_more = True
    while has_more:
        outbox = scheduler.flush()
        has_more, decided = outbox.has_more, outbox.batch.facts if outbox.batch else ()
        yield from (fact for fact in decided if isinstance(fact, facts.Placed))
