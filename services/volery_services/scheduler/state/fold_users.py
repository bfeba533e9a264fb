"""Applies the facts about users' feeds, enqueued jobs, secrets and schedules."""

from dataclasses import replace
from typing import TypeVar, assert_never

from volery_services.scheduler.state import facts
from volery_services.scheduler.state.cluster import Head, State
from volery_services.scheduler.state.feeds import ChangeRow

T = TypeVar("T")

CLUSTER = "volery-cluster"
"""The user in the audit's entries for what nobody asked for. No real user can have this name."""


def apply(head: Head, fact: facts.AnyUserFact, at: float) -> None:
    user = fact.user
    match fact:
        case facts.Dequeued():
            head.intake.on_taken(user, fact.writer, fact.number)
        case facts.JobRefused():
            about = ChangeRow(None, fact.name, fact.key, fact.tags, "refused", fact.reason)
            head.changes.append(user, at, *about._replace(error=fact.error, seq=fact.seq))
        case facts.Audited():
            audit(head, at, user, fact.action, fact.target, fact.details)
        case facts.SecretSet():
            _set(head.secrets, user, fact.name, fact.secret)
        case facts.ScheduleSet():
            _set(head.schedules, user, fact.name, fact.schedule)
        case facts.ScheduleAdvanced():
            own = head.schedules[user]
            own[fact.name] = replace(
                own[fact.name],
                next_at=fact.next_at,
                last_job=fact.last_job,
                last_tick=fact.last_tick,
            )
        case facts.ChangesCleared():
            del head.changes.by_name[user]
        case _:
            assert_never(fact)


def append_changes(state: State, fact: facts.JobsChanged, at: float) -> None:
    for job_id, entered, reason, exit_code in fact.changes:
        spec = (job := state.jobs[job_id]).spec
        row = ChangeRow(job_id, job.name, spec.key, spec.tags, entered, reason, exit_code)
        state.head.changes.append(job.user, at, *row)


def trim_feeds(head: Head, fact: facts.FeedsTrimmed) -> None:
    for feeds, excess in ((head.changes, fact.changes), (head.audit, fact.audit)):
        for name, through in excess.items():
            feeds.drop(name, through)


def audit(head: Head, at: float, user: str, action: str, target: str, details: str = "") -> None:
    """Append to the audit. Each user's action has its own feed, which no other can push out."""
    head.audit.append(f"{user} {action}", at, user, action, target, details)


def _set(table: dict[str, dict[str, T]], user: str, name: str, value: T | None) -> None:
    if value is not None:
        table.setdefault(user, {})[name] = value
        return
    del table[user][name]
    if not table[user]:
        del table[user]
