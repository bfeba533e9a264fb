"""Holds a run's history against the promises. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from benchmarks.chaos.history import Action, Fault, History, Job, Part
from benchmarks.chaos.ledger import Ledger, output_line

MOMENT_S = 1.0
"""How long a thawed keeper, or an agent that has returned, may take to stop an old attempt."""


class Kind(StrEnum):
    LOST = "jobs lost"
    OVERLAP = "overlaps"
    RERUN = "reruns of a recorded end"
    STRAY = "stray processes"
    NO_OUTPUT = "jobs with output missing"
    THAWED_HOST = "limit: a host frozen and thawed"
    UNGUARDED = "limit: agent and keeper lost together"

    @property
    def is_violation(self) -> bool:
        return self not in (Kind.THAWED_HOST, Kind.UNGUARDED)


class Finding(NamedTuple):
    kind: Kind
    detail: str


def check(history: History) -> list[Finding]:
    by_task = defaultdict(list)
    for ledger in history.ledgers:
        by_task[ledger.job, ledger.task].append(ledger)
    findings = [Finding(Kind.STRAY, f"{process} was left") for process in history.leftovers]
    for job in history.jobs:
        tasks = [by_task[job.name, task] for task in range(job.tasks)]
        findings += _losses(job, tasks)
        for task, ledgers in enumerate(tasks):
            findings += _reruns(job, task, ledgers)
            findings += _trespasses(job, task, ledgers, history.faults)
    return findings


def _losses(job: Job, tasks: list[list[Ledger]]) -> Iterator[Finding]:
    causes = (_why_lost(job, task, ledgers) for task, ledgers in enumerate(tasks))
    expected = {output_line(job.name, t, r) for t in range(job.tasks) for r in range(job.ranks)}
    if cause := job.complaint or next(filter(None, causes), None):
        yield Finding(Kind.LOST, f"{job.name} (id {job.id}): {cause}")
    elif missing := expected - set(job.output.splitlines()):
        yield Finding(Kind.NO_OUTPUT, f"{job.name} (id {job.id}) lacks {sorted(missing)}")


def _why_lost(job: Job, task: int, ledgers: list[Ledger]) -> str | None:
    if (end := job.ends.get(task)) is None:
        return f"task {task} never completed"
    done = {ledger.rank for ledger in ledgers if ledger.attempt == end.attempt and ledger.done}
    if done != set(range(job.ranks)):
        return f"task {task} counts as completed, but attempt {end.attempt} did not run to its end"
    return None


def _reruns(job: Job, task: int, ledgers: list[Ledger]) -> Iterator[Finding]:
    end, started = job.ends.get(task), set()
    for ledger in sorted(ledgers, key=lambda ledger: ledger.started_at):
        if end and (ledger.attempt > end.attempt or ledger.started_at > end.seen_at):
            yield Finding(Kind.RERUN, f"{ledger} followed the end of attempt {end.attempt}")
        elif (ledger.attempt, ledger.rank) in started:
            yield Finding(Kind.RERUN, f"{ledger} was started twice")
        started.add((ledger.attempt, ledger.rank))


def _trespasses(
    job: Job, task: int, ledgers: list[Ledger], faults: list[Fault]
) -> Iterator[Finding]:
    """Ranks that ran on after a later attempt had started, or after their task had ended."""
    end = job.ends.get(task)
    for ledger in ledgers:
        starts = [other.started_at for other in ledgers if other.attempt > ledger.attempt]
        if starts:
            kind, deadline = Kind.OVERLAP, min(starts)
        elif end and ledger.started_at <= end.seen_at:
            kind, deadline = Kind.STRAY, end.seen_at
        else:
            continue
        late = {at: _limit(ledger, at, faults) or kind for at in ledger.times if at > deadline}
        for found in dict.fromkeys(late.values()):
            times = [at for at in late if late[at] is found]
            yield Finding(found, f"{ledger} ran from {times[0]:.2f} to {times[-1]:.2f}")


def _limit(ledger: Ledger, at: float, faults: list[Fault]) -> Kind | None:
    """The stated limit, if any, that lets this rank run at this time."""
    here = [f for f in faults if f.target == ledger.node and f.action is not Action.CUT]
    for host in (f for f in here if (f.action, f.part) == (Action.FREEZE, Part.NODE)):
        if ledger.started_at < host.healed_at <= at <= host.healed_at + MOMENT_S:
            return Kind.THAWED_HOST
    for keeper in (f for f in here if f.keeper == ledger.keeper):
        keeper_back_at = math.inf if keeper.action is Action.KILL else keeper.healed_at
        for agent in (f for f in here if f.part is Part.AGENT):
            both_lost_at = max(keeper.began_at, agent.began_at)
            one_back_at = min(keeper_back_at, agent.healed_at)
            if both_lost_at < one_back_at and both_lost_at <= at <= one_back_at + MOMENT_S:
                return Kind.UNGUARDED
    return None
