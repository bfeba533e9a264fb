"""Holds a run's history against the promises. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from benchmarks.chaos import contents
from benchmarks.chaos.history import Action, Fault, History, Job, Part
from benchmarks.chaos.ledger import Ledger, output_line

MOMENT_S = 1.0
"""How long a thawed keeper, or an agent that has returned, may take to stop an old attempt."""
SILENT_BEFORE_DEATH_S = (8.0, 2.0)
"""A node that is declared dead must have been silenced between this long before and that long."""


class Kind(StrEnum):
    LOST = "jobs lost"
    OVERLAP = "overlaps"
    FALSE_DEATH = "healthy nodes declared dead"
    RERUN = "reruns of a recorded end"
    STRAY = "stray processes"
    NO_OUTPUT = "jobs with output missing"
    BAD_RESULT = "results wrong or missing"
    BAD_CHECKPOINT = "checkpoints wrong, stale or missing"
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
    findings += _false_deaths(history)
    for job in history.jobs:
        tasks = [by_task[job.name, task] for task in range(job.tasks)]
        findings += (losses := list(_losses(job, tasks)))
        if job.lines and not any(loss.kind is Kind.LOST for loss in losses):
            findings += _wrong_files(job)
        if job.commits:
            findings += _wrong_resumptions(job, tasks[0], history.faults)
        for task, ledgers in enumerate(tasks):
            findings += _reruns(job, task, ledgers)
            findings += _trespasses(job, task, ledgers, history.faults)
    return findings


def _false_deaths(history: History) -> Iterator[Finding]:
    for node, at in history.deaths:
        start, end = (at - before_s for before_s in SILENT_BEFORE_DEATH_S)
        if not any(fault.silences(node, start, end) for fault in history.faults):
            yield Finding(Kind.FALSE_DEATH, f"node {node} at {at:.2f}")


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


def _wrong_files(job: Job) -> Iterator[Finding]:
    """Compare what was fetched with what each task's completed attempt wrote."""
    results, checkpoint = {}, {}
    for task, end in job.ends.items():
        folder = f"{task}/" if job.tasks > 1 else ""
        for rank in range(job.ranks):
            written = partial(contents.of, job.name, task, end.attempt, rank, lines=job.lines)
            results[folder + contents.file_of(rank)] = written(step=0)
            if job.commits:
                checkpoint[contents.file_of(rank)] = written(step=job.commits)
    for kind, found, expected in (
        (Kind.BAD_RESULT, job.results, results),
        (Kind.BAD_CHECKPOINT, job.checkpoint, checkpoint),
    ):
        for difference in contents.differences(found, expected):
            yield Finding(kind, f"{job.name} (id {job.id}): {difference}")


def _wrong_resumptions(job: Job, ledgers: list[Ledger], faults: list[Fault]) -> Iterator[Finding]:
    """Each rank must start from a whole checkpoint of its own, no older than the one owed."""
    for ledger in ledgers:
        if ledger.resumed_from is not None and (fault := _why_wrong(job, ledger, ledgers, faults)):
            yield Finding(Kind.BAD_CHECKPOINT, f"{ledger} {fault}")


def _owed(job: Job, ledger: Ledger, earlier: list[Ledger], faults: list[Fault]) -> tuple[int, int]:
    """Return the attempt and step of the last commit that was sure to be stored, or zeros.

    A node that falls silent may take its unsent commits with it.
    """
    owed = [(0, 0)]
    for attempt in {each.attempt for each in earlier}:
        ranks = [each for each in earlier if each.attempt == attempt]
        owed += [contents.origin(data) for it in ranks for data in (it.resumed_from or {}).values()]
        was_silenced = any(
            fault.silences(it.node, it.started_at, ledger.started_at)
            for it in ranks
            for fault in faults
        )
        if (
            len(ranks) == job.ranks
            and not was_silenced
            and (step := min(it.commits for it in ranks))
        ):
            owed.append((attempt, step))
    return max(owed)


def _why_wrong(job: Job, ledger: Ledger, ledgers: list[Ledger], faults: list[Fault]) -> str | None:
    before = [each for each in ledgers if each.attempt < ledger.attempt]
    earlier = {(each.attempt, each.rank): each.commits for each in before}
    owed = _owed(job, ledger, before, faults)
    if not ledger.resumed_from:
        lacked = f"started from nothing, not from step {owed[1]} of attempt {owed[0]}"
        return lacked if any(owed) else None
    name = contents.file_of(ledger.rank)
    attempt, step = contents.origin(ledger.resumed_from.get(name, b""))
    written = contents.of(job.name, ledger.task, attempt, ledger.rank, step, job.lines)
    if difference := next(contents.differences(ledger.resumed_from, {name: written}), None):
        return f"started from a checkpoint in which {difference}"
    if not 0 < step <= earlier.get((attempt, ledger.rank), -1) + 1:
        return f"started from step {step} of attempt {attempt}, which was never committed"
    if (attempt, step) < owed:
        return f"started from step {step} of attempt {attempt}, not {owed[1]} of {owed[0]}"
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
    here = [
        f for f in faults if f.target == ledger.node and f.action in (Action.KILL, Action.FREEZE)
    ]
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
